"""What a build's steps do, on `base` and on images, through the official SDK."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_port, wait_for_process, wait_for_url

from ramet.blame import Blame, blame_of
from tests import oci
from tests.e2e.conftest import point_sdk_at
from tests.e2e.helpers import fork, out
from tests.installed import ON_HOST
from tests.registry import Registry
from tests.server import Server

pytestmark = pytest.mark.skipif(ON_HOST, reason="it needs a Ramet that may pull from the tests' own registry")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as running:
        yield running


@pytest.fixture(scope="module")
def server(base_image, registry, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("builds"), warm_pool=0, **registry.settings)
    try:
        yield server.start()
    finally:
        server.close()
        shutil.rmtree(server.home)


@pytest.fixture(autouse=True)
def ramet(server, monkeypatch):
    point_sdk_at(server, monkeypatch)
    yield server
    for info in Sandbox.list().next_items():
        Sandbox.kill(info.sandbox_id)
    assert server.vms() == []


def build(template, name, **options):
    """Returns the lines of its log."""
    lines = []
    options = {"cpu_count": 1, "memory_mb": 256} | options
    Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return lines


def failure_of(template):
    with pytest.raises(BuildException) as raised:
        build(template, "never")
    return str(raised.value)


def test_an_image_with_musl_no_bash_and_its_own_user_path_and_workdir_is_built_offline(registry, tmp_path):
    accounts = "root:x:0:0:root:/root:/bin/sh\napp:x:1000:1000::/srv:/bin/sh"
    image = oci.musl(Env=["PATH=/opt/bin:/usr/local/bin:/bin", "A=image", "B=image", "C=image"], User="app").adding(
        oci.layer(
            oci.file("etc/passwd", accounts),
            oci.file("etc/profile", "export PATH=/usr/bin:/bin\n"),
            oci.file("etc/skel/.profile", "# from skel\n"),
            oci.symlink("etc/resolv.conf", "/run/systemd/resolve/stub-resolv.conf"),
            oci.file("opt/bin/tool", "#!/bin/sh\necho tool\n", 0o755),
            oci.directory("run/app", uid=1000),
            oci.whiteout("tmp"),
        ),
        WorkingDir="/srv/work",
    )
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/script").write_text("#!/bin/sh\necho copied\n")
    (tmp_path / "src/deep/script").chmod(0o750)
    (tmp_path / "src/link").symlink_to("deep/script")
    steps = (
        Template(file_context_path=tmp_path)
        .from_image(registry.push("musl:1", image))
        .set_envs({"D": "${A}-built"})
        .copy("src", "here")
        .run_cmd("echo $(tool) $(hello) $(here/link) $(id -un) $PWD $D | tee /run/app/seen")
    )
    template = steps.set_start_cmd("echo $D $(id -u) >started; exec httpd -f -p 8080", wait_for_port(8080))
    seen = "tool hello from musl copied app /srv/work image-built"
    assert seen in build(template, "musl")

    parent = Sandbox.create("musl", envs={"B": "create", "C": "create"})
    for sandbox in (parent, *fork(parent)):
        line = "echo $A $B $C $D $(tool) $(id -un) $PWD $(hostname -i)"
        assert out(sandbox, line, envs={"C": "run"}) == "image create run image-built tool app /srv/work 127.0.1.1"
    assert out(parent, "cat /run/app/seen; wget -qO- localhost:8080/started") == f"{seen}\nimage-built 1000"
    assert out(parent, "stat -c '%u %a' here here/deep/script /tmp") == "1000 755\n1000 750\n0 1777"
    assert parent.files.read("/etc/resolv.conf").startswith("nameserver ")
    assert (
        out(parent, "echo $(id -u) $HOME; cat ~/.profile; touch ~/mine", user="user") == "1001 /home/user\n# from skel"
    )

    message = failure_of(Template().from_template("musl").run_cmd("echo $D is inherited >&2; exit 3"))
    assert message.startswith("Step 1: failed to run command 'echo $D is inherited >&2; exit 3': exit status 3.")
    assert "\nimage-built is inherited" in message
    assert blame_of(message) == (Blame.WORKLOAD, "build_step_failed")


def test_identical_builds_do_the_work_once_and_a_changed_step_runs_from_there_on():
    def recipe(last):
        return Template().from_template("base").run_cmd("echo one; date +%N >stamp").run_cmd(last)

    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda name: build(recipe("echo two"), name), ["twin-a", "twin-b", "twin-c"]))
    lines = [line for log in logs for line in log]
    assert [lines.count(line) for line in ("one", "two", "[finalize] Booting the template")] == [1, 1, 1]

    Template.delete("twin-a")
    stamps = [out(Sandbox.create(name), "cat stamp") for name in ("twin-b", "twin-c")]
    assert stamps[0] == stamps[1] != ""
    assert f"\n{stamps[0]}" in failure_of(recipe("cat stamp; false"))


@pytest.mark.slow
def test_a_dockerfile_on_an_image_that_names_no_user(registry, tmp_path):
    for name in ("conf/a.ini", "conf/sub/b.ini", "conf/sub/c.txt", "app-1.jar", "one", "root/etc/added"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "conf/twin").hardlink_to(tmp_path / "conf/a.ini")
    dockerfile = f"""
        FROM {registry.push("debian:1", oci.debian())}
        ENV PATH=/opt/x:$PATH TARGET=/app
        WORKDIR $TARGET
        WORKDIR sub
        COPY conf/ all/
        COPY conf/**/*.ini inis
        COPY *.jar app.jar
        COPY --chown=nobody:nogroup --chmod=600 one renamed
        COPY --chown=7 one all
        COPY --chown=nobody root /
        RUN echo "$BASH" $(id -un) >by
        USER builder
        RUN touch ~/mine
    """
    build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile), "docker", min_free_disk_mb=12_000)
    sandbox = Sandbox.create("docker")
    assert out(sandbox, "echo $(id -un) $PWD ${PATH%%:*} $(cat by) ~/m*") == (
        "builder /app/sub /opt/x /bin/bash root /home/builder/mine"
    )
    assert out(sandbox, "echo $(find . -type f | sort)") == (
        "./all/a.ini ./all/one ./all/sub/b.ini ./all/sub/c.txt ./all/twin ./app.jar ./by "
        "./inis/a.ini ./inis/sub/b.ini ./renamed"
    )
    assert out(sandbox, "stat -c '%u:%g %a %h' renamed all/one all/twin").split("\n") == [
        "65534:65534 600 1",
        "7:7 644 1",
        "0:0 644 2",
    ]
    assert out(sandbox, "stat -c %U /etc /etc/added") == "root\nnobody"
    assert int(out(sandbox, "df -m / | tail -n 1").split()[3]) >= 12_000

    image = Template().from_image(registry.push("debian:1", oci.debian()))
    message = failure_of(image.run_cmd("test $(id -un):$PWD = user:/home/user").run_cmd("whoami", user="root123"))
    assert "Step 2: failed to run command 'whoami': command failed: unauthenticated: invalid username" in message


@pytest.mark.slow
def test_an_image_with_no_shell_and_no_accounts_runs_its_own_program_as_its_number(registry):
    with open(oci.program("busybox", "busybox-static"), "rb") as busybox:  # noqa: PTH123
        image = oci.Image((oci.layer(oci.file("ash", busybox.read(), 0o755)),), {"User": "4242:4243"})
    bare = registry.push("bare:1", image)
    build(Template().from_image(bare), "bare")
    sandbox = Sandbox.create("bare")
    sandbox.files.write("/tmp/made", "x")
    assert sandbox.files.get_info("/tmp/made").owner == "4242"
    assert "Uid:\t4242" in out(
        sandbox, 'while read -r line; do echo "$line"; done </proc/$$/status', shell=["/ash", "-c"]
    )
    assert blame_of(failure_of(Template().from_image(bare).run_cmd("true"))) == (Blame.WORKLOAD, "no_shell")


@pytest.mark.slow
def test_start_commands_are_waited_for_inherited_and_run_again_at_every_boot():
    def base():
        return Template().from_template("base")

    serve = "mkdir -p www; echo $(id -un) $WHO >>www/boots; cd www; exec python3 -m http.server 8000"
    build(base().set_envs({"WHO": "parent"}).set_start_cmd(serve, wait_for_url("http://localhost:8000/boots")), "web")
    child = Template().from_template("web").set_envs({"WHO": "child"}).set_user("root")
    build(child, "web-child")
    sandbox = Sandbox.create("web-child")
    assert out(sandbox, "echo $(id -un) $WHO; curl -s localhost:8000/boots") == "root child\nuser parent"
    assert [process.args[-1] for process in sandbox.commands.list()] == [serve]
    sandbox.pause(keep_memory=False)
    assert out(sandbox.connect(), "curl -s localhost:8000/boots") == "user parent\nuser parent"

    build(base().set_start_cmd("sleep 1; exec tail -f /dev/null", wait_for_process("tail")), "tail")
    message = failure_of(base().set_start_cmd("echo no config >&2; exit 9", wait_for_port(1)))
    assert message.startswith("Step finalize: The start command")
    assert "exit status 9. Its output ended:\nno config" in message
    without_curl = base().run_cmd("rm /usr/bin/curl", user="root")
    assert "needs curl" in failure_of(without_curl.set_start_cmd("true", wait_for_url("http://localhost:1")))
