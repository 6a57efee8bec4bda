"""What the import rules cannot see."""

import ast
import re
from pathlib import Path

import whyidle
from whyidle.fixes import FIXES

SOURCE = Path(whyidle.__file__).parent
# Adapters, switches and readers; the text of advice; and what users' own code imports or runs.
MAY_NAME_A_FRAMEWORK = (
    "probe/adapters/",
    "probe/fixes/",
    "readers/",
    "rules/",
    "fixes/__init__",
    "checkup/",
    "feed/",
    "demo/",
    "cli/check",
    "cli/demo",
)


def test_only_adapters_switches_readers_and_advice_name_a_framework():
    files = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.py")}
    naming = {n for n, text in files.items() if re.search("(?i)torch|tensorflow|keras|jax", text)}
    assert {name for name in naming if not name.startswith(MAY_NAME_A_FRAMEWORK)} == set()


def test_each_fix_has_a_switch_in_each_of_its_frameworks_and_no_other():
    from whyidle.probe.fixes import keras, tensorflow
    from whyidle.probe.fixes.pytorch import registry

    def entries(*owners):
        return {name for name, fix in FIXES.items() if fix.edits.keys() & set(owners)}

    # Less accumulation is made only by editing the job's own numbers.
    assert entries("torch") - {"accumulation"} == registry.FIXES.keys()
    assert entries("keras") == keras.FIXES.keys()
    assert (
        entries("tensorflow", "tf.data") - {"gc", "cache", "batch_size"} == tensorflow.FIXES.keys()
    )


def probe_sources(*folders):
    paths = [path for folder in folders for path in (SOURCE / "probe" / folder).rglob("*.py")]
    return {path.name: ast.parse(path.read_text()) for path in paths}


def private_names_in(tree):
    """Those that are imported, read from anything but `self`, or given as text."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (*node.module.split("."), *(each.name for each in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_private_name_of_torch_is_listed_once_and_is_there():
    from whyidle.probe.adapters.pytorch import private_names

    trees = probe_sources("adapters/pytorch", "fixes/pytorch")
    del trees["private_names.py"]
    names = {name for tree in trees.values() for name in private_names_in(tree)}
    used = {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}
    listed = [name for needs in private_names.NEEDS.values() for name in needs]
    parts = {part for name in listed for part in re.split("[.:]", name)}
    of_others = {"_getframe", "_exit", "_mgr", "_mask", "_cache", "_abc", "_fields", "_asdict"}
    of_others |= {"_thread", "_attn_implementation", "_supports_sdpa"}
    assert used - parts == of_others
    assert {re.split("[.:]", name)[-1] for name in listed if ":_" in name or "._" in name} <= names
    assert [each for each in private_names.NEEDS if private_names.missing(each)] == []


def test_only_the_core_knows_how_closely_a_step_is_watched_and_no_part_gets_the_loop_untyped():
    texts = {path: path.read_text() for path in (SOURCE / "probe").rglob("*.py")}
    assert {path.parent.name for path, text in texts.items() if "adds_detail" in text} == {"core"}
    assert not [path for path, text in texts.items() if re.search(r"\b(loop|watch): Any", text)]
