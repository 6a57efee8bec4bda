"""What the old side of --since sees."""

import os

import pytest
from conftest import kernel_offers

from compare.test_live import all_files, git
from whyidle.compare.git import find_commit, old_files
from whyidle.sandbox import workspace as workspaces

LISTING = (
    "cd ..; for n in $(find -L . -type f ! -path '*/.git*' | sort); do echo $n $(cat $n); done"
)


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_old_tracked_files_with_todays_others(shell, monkeypatch, tmp_path_factory, method):
    if not kernel_offers(method):
        pytest.skip("this kernel has no such sandbox")
    top = shell.folder
    for folder in ("work", "was_folder", "part"):
        (top / folder).mkdir()
    for name in ("changed", "deleted", "was_file", "was_folder/a", "work/same", "part/inner"):
        (top / name).write_text("old")
    (top / "link").symlink_to("changed")
    (top / ".gitignore").write_text("ignored")
    for folder in ("part", "."):
        git(shell, "-C", folder, "init")
        git(shell, "-C", folder, "add", ".")
        git(shell, "-C", folder, "commit", "-m", "Begin")
    git(shell, "rm", "-r", "deleted", "was_file", "was_folder", "link")
    (top / "was_file").mkdir()
    for name in ("changed", "added", "was_file/b", "was_folder", "link", "part/inner", "ignored"):
        (top / name).write_text("new")
    git(shell, "add", "added", "was_file", "was_folder", "link")
    git(shell, "update-index", "--assume-unchanged", "changed")
    git(shell, "config", "diff.ignoreSubmodules", "dirty")
    (top / "untracked").write_text("new")
    os.utime(top / "work/same", (1, 1))
    before = all_files(top)

    monkeypatch.chdir(top / "work")
    monkeypatch.setattr(workspaces, "METHODS", {method: ""})
    revision = old_files(*find_commit("HEAD"), tmp_path_factory.mktemp("old"))
    with workspaces.open_workspace() as workspace:
        workspace.choose_method(["sh"], revision.folder)
        workspace.revision = revision
        workspace.clear()
        supervisor = workspace.start(["sh", "-c", LISTING], dict(os.environ))
        supervisor.wait()
        supervisor.communicate()
        seen = dict(line[2:].split() for line in workspace.log.read_text().splitlines())
    old = ["changed", "deleted", "link", "part/inner", "was_file", "was_folder/a", "work/same"]
    assert seen == dict.fromkeys(old, "old") | {"ignored": "new", "untracked": "new"}
    assert str(top / "work/same") not in revision.files and all_files(top) == before
