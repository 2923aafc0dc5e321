from tests.null_gpu.control import is_active

collect_ignore_glob = [] if is_active() else ["test_*.py"]
