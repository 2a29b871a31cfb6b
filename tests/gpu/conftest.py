from support.targets import ON_GPU

collect_ignore_glob = [] if ON_GPU else ["*.py"]
