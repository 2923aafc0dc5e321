import time

from megatron.parallel.background import in_background


def test_the_work_is_freed_before_its_outcome_is_told():
    freed = []

    class Work:
        def __call__(self):
            time.sleep(0.05)  # By then, only the thread holds it.
            return 7

        def __del__(self):
            time.sleep(0.05)
            freed.append(True)

    outcome = in_background(Work(), "test")
    assert outcome.result() == 7 and freed
