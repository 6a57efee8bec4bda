"""The fixes for garbage collection still free what the job needs freed."""

from probe.real_runs import EPOCHS, LOOP
from whyidle.probe.core import heap


def test_only_a_routine_collection_that_frees_little_is_skipped(shell):
    job = """
        import gc, weakref
        alive = weakref.WeakSet()
        Rows.__len__ = lambda self: 32
        def after_step():
            garbage = torch.ones(SIZE)
            garbage.cycle = garbage
            alive.add(garbage)
            del garbage
            gc.collect(1)
            sys.built += 1000 * bool(alive)
            if (epoch, step) == (2, 9):  # As between two stages.
                gc.collect()
                assert not alive
    """
    for size, is_skipped in (("2**24", False), ("1", True)):
        stdout = shell.applying("gc=rare", EPOCHS, f"SIZE = {size}", job, LOOP).stdout
        assert (int(stdout.split()[-1]) > 1000) == is_skipped


def test_what_was_frozen_is_still_collected_between_stages_and_at_exit(shell):
    job = """
        import atexit, gc
        atexit.register(lambda: print("frozen at exit:", gc.get_freeze_count()))
        class Stage:
            def __del__(self):
                print("collected")
        stages = [Stage()]
        stages[0].cycle = stages[0]
        def after_epoch():
            if epoch == 1:
                del stages[0]
                gc.collect()
    """
    lines = shell.applying("gc=freeze", EPOCHS, job, LOOP).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("collected", "frozen at exit: 0")


def test_a_control_groups_limit_counts_and_its_file_cache_does_not(tmp_path):
    stat = "anon 5\ninactive_file 70\nactive_file 30\n"
    for name, text in (("max", "1000\n"), ("current", "900\n"), ("stat", stat)):
        (tmp_path / f"memory.{name}").write_text(text)
    assert heap.available_bytes(str(tmp_path)) == 200
    (tmp_path / "memory.max").write_text("max\n")
    assert heap.available_bytes(str(tmp_path)) > 2**20
