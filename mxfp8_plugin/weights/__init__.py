"""The storage of a served weight, and the ways in which it is written."""
