import json
import re
import subprocess
import sys

import pytest

from flarestep.core.values._errors import InvalidInputError, WorkflowError
from flarestep.runtime.scheduling._os_scheduler import (
    crontab_block,
    install_crontab,
    install_systemd,
    systemd_units,
    uninstall_crontab,
    uninstall_systemd,
)

TICK = ["/opt/shop/bin/flarestep", "tick", "app:registry"]
AWKWARD = ["50%", "%", "a\\%b", "\\\\", "end\\", "it's", '"', "$HOME", "`id`", "a b; c", "#", "~", "*", "", "é"]
STAND_IN = """#!/bin/sh
table="${0%/*}/table"
if [ -e "$table.fails$1" ]; then echo "not allowed to use this program" >&2; exit 1; fi
if [ "$1" = - ]; then exec /bin/cat > "$table"; fi
if [ -e "$table" ]; then exec /bin/cat "$table"; fi
echo "no crontab for tester" >&2; exit 1
"""


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """The file behind a stand-in `crontab`. Nothing else is on PATH, so the real one is out of reach."""
    program = tmp_path / "bin" / "crontab"
    program.parent.mkdir()
    program.write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    return program.with_name("table")


def test_the_first_installation_makes_a_crontab(table):
    install_crontab("shop", TICK, "/srv/shop")
    assert table.read_text() == (
        "# BEGIN flarestep shop\n"
        "* * * * * cd /srv/shop && exec /opt/shop/bin/flarestep tick app:registry\n"
        "# END flarestep shop\n"
    )


def test_installing_again_replaces_in_place_and_leaves_other_entries_alone(table):
    theirs = b"MAILTO=ops\r\n\n# caf\xe9\n0 3 * * * backup"
    table.write_bytes(theirs)
    install_crontab("shop", TICK, "/old")
    install_crontab("shop-2", TICK, "/other")
    install_crontab("shop", TICK, "/new")
    other = crontab_block("shop-2", TICK, "/other").encode()
    assert table.read_bytes() == theirs + b"\n" + crontab_block("shop", TICK, "/new").encode() + other
    assert [uninstall_crontab("shop"), uninstall_crontab("shop")] == [True, False]
    assert table.read_bytes() == theirs + b"\n" + other


def test_uninstalling_nothing_makes_no_crontab(table):
    assert not uninstall_crontab("shop")
    assert not table.exists()


@pytest.mark.parametrize("argument", ["-l", "-"])
def test_a_failure_of_crontab_is_reported_and_loses_nothing(table, argument):
    table.write_text("0 3 * * * backup\n")
    table.with_name(f"table.fails{argument}").touch()
    with pytest.raises(WorkflowError, match="not allowed to use this program"):
        install_crontab("shop", TICK, "/srv")
    assert table.read_text() == "0 3 * * * backup\n"


def test_a_block_that_lost_its_end_is_left_alone(table):
    table.write_text("# BEGIN flarestep shop\n0 3 * * * backup\n")
    with pytest.raises(InvalidInputError, match="crontab -e"):
        install_crontab("shop", TICK, "/srv")
    assert table.read_text() == "# BEGIN flarestep shop\n0 3 * * * backup\n"


def test_a_host_without_cron_is_told_so(table):
    table.with_name("crontab").unlink()
    with pytest.raises(WorkflowError, match="no `crontab` program"):
        install_crontab("shop", TICK, "/srv")


@pytest.mark.parametrize("unescaped", ["", "%", "%\\"], ids=["nothing", "percent", "percent-and-backslash"])
def test_the_command_arrives_as_written_whatever_cron_unescapes(tmp_path, unescaped):
    directory = tmp_path / "it's 100% $here"
    directory.mkdir()
    report = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv[1:]]))"
    line = crontab_block("shop", [sys.executable, "-c", report, *AWKWARD], directory).split("\n")[1]
    assert "%" not in re.sub(r"\\.", "", line)
    script = re.sub(r"\\(.)", lambda pair: pair[1] if pair[1] in unescaped else pair[0], line.split(" ", 5)[5])
    assert json.loads(subprocess.check_output(["/bin/sh", "-c", script])) == [str(directory), *AWKWARD]


def test_the_program_and_the_directory_are_made_absolute(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"cd {tmp_path} && exec {table.parent}/crontab\n" in crontab_block("shop", ["crontab"], "bin/..")
    assert f"exec {tmp_path}/app/venv/flarestep\n" in crontab_block("shop", ["./venv/flarestep"], "app")


@pytest.mark.parametrize("generate", [crontab_block, systemd_units])
@pytest.mark.parametrize(
    ("title", "command", "directory", "message"),
    [
        ("my shop", TICK, "/srv", "title 'my shop'"),
        ("../shop", TICK, "/srv", "title '../shop'"),
        ("shop\n", TICK, "/srv", "title"),
        ("shop", "flarestep tick", "/srv", "list of words"),
        ("shop", [], "/srv", "list of words"),
        ("shop", ["flarestep"], "/srv", "not on PATH"),
        ("shop", [*TICK, "a\nb"], "/srv", "newline"),
        ("shop", TICK, "/srv\nshop", "newline"),
    ],
)
def test_what_cannot_be_scheduled_is_refused(generate, title, command, directory, message):
    with pytest.raises(InvalidInputError, match=message):
        generate(title, command, directory)


def test_each_schedulers_own_limit_is_refused():
    with pytest.raises(InvalidInputError, match="Put it in a script"):
        crontab_block("shop", [*TICK, "x" * 1000], "/srv")
    with pytest.raises(InvalidInputError, match="systemd cannot run"):
        systemd_units("shop", ["/opt/$shop/flarestep"], "/srv")


def test_systemd_takes_the_command_as_text():
    units = systemd_units("shop", ["/bin/tick", "%h", "${HOME}", 'a "b"', ";", "", "end\\"], "/srv/100%\\")
    service = units["flarestep-shop.service"].splitlines()
    assert r'ExecStart="/bin/tick" "%%h" "$${HOME}" "a \"b\"" ";" "" "end\\"' in service
    assert r"WorkingDirectory=/srv/100%%\/" in service
    assert "OnCalendar=*-*-* *:*:00 UTC" in units["flarestep-shop.timer"].splitlines()


def test_units_are_replaced_in_place_and_removed_with_their_link(tmp_path):
    folder = tmp_path / "systemd" / "user"
    install_systemd(folder, "shop", TICK, "/old")
    service, timer = install_systemd(folder, "shop", TICK, "/new")
    assert {path.name: path.read_text() for path in folder.iterdir()} == systemd_units("shop", TICK, "/new")
    others = install_systemd(folder, "shop-2", TICK, "/other")
    link = folder / "timers.target.wants" / timer.name
    link.parent.mkdir()
    link.symlink_to(timer)
    assert uninstall_systemd(folder, "shop") == [link, timer, service]
    assert uninstall_systemd(folder, "shop") == []
    assert set(folder.rglob("*")) == {*others, link.parent}


def test_a_unit_written_by_someone_else_is_left_alone(tmp_path):
    theirs = tmp_path / "flarestep-shop.timer"
    theirs.write_text("[Timer]\n")
    with pytest.raises(InvalidInputError, match="not written by flarestep"):
        install_systemd(tmp_path, "shop", TICK, "/srv")
    with pytest.raises(InvalidInputError, match="not written by flarestep"):
        uninstall_systemd(tmp_path, "shop")
    assert list(tmp_path.glob("flarestep-*")) == [theirs]
