"""Reading and writing checkpoints, without SGLang. Nothing in one is ever unpickled or run."""
