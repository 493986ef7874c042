"""An image's way to a forked server, on whichever engine and disks the host has. It needs no registry."""

import httpx
from e2b import PtySize, Sandbox, Template, wait_for_port

from tests import oci
from tests.e2e.catalogue import PATIENT, spawn
from tests.e2e.helpers import out


def test_an_archive_becomes_a_template_whose_server_and_terminal_survive_a_fork(running_host, agent, tmp_path):
    api = running_host[1]
    image = oci.busybox(Env=["FLAVOUR=plain"], WorkingDir="/srv").adding(oci.layer(oci.whiteout("bin/yes")))
    (tmp_path / "image.tar").write_bytes(oci.oci_archive(image))
    (tmp_path / "page").write_text("copied")
    adding = spawn(api, "add", tmp_path / "image.tar", "imported", "--cpu-count=1", "--memory-mb=256")
    said = adding.communicate()
    assert adding.returncode == 0, said
    try:
        recipe = Template(tmp_path).from_template("imported").copy("page", "/tmp/site/")
        recipe = recipe.run_cmd("echo $FLAVOUR >>/tmp/site/page")
        recipe = recipe.set_start_cmd("httpd -f -p 127.0.0.1:8000 -h /tmp/site", wait_for_port(8000))
        Template.build(recipe, "site", cpu_count=1, memory_mb=256)

        parent = Sandbox.create("site", metadata={"ramet.disk_mb": "30000"}, **PATIENT)
        terminal = parent.pty.create(PtySize(rows=24, cols=80), timeout=0)
        terminal.disconnect()
        (child,) = parent.fork()
        child.pause()
        child.connect()

        assert out(child, "pwd; ls /bin/yes 2>/dev/null; true") == "/srv"
        assert int(out(child, "df -m / | awk 'END {print $2}'")) > 28_000
        to_port = {"host": child.get_host(8000)}
        page = httpx.get(api.variables["E2B_API_URL"] + "/page", headers=to_port, trust_env=False, timeout=300)
        assert page.text == "copiedplain\n"
        attached, shown = child.pty.connect(terminal.pid, timeout=0), []
        child.pty.send_stdin(terminal.pid, b"echo $((6 * 7)); exit\n")
        attached.wait(on_pty=shown.append)
        assert b"42" in b"".join(shown)
    finally:
        for name in ("site", "imported"):
            Template.delete(name)
