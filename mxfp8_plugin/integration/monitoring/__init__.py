"""Shows operators what is being served: in the log, in /server_info and in /metrics."""
