import grp
import os
import pwd
import shutil
import stat
import tempfile

import pytest

from shardfeed import AccessError, Client, UsageError
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.problems import ConfigError
from tests.support.batches import digests
from tests.support.building import mentions
from tests.support.daemon import shardfeed, until
from tests.support.root import Root


def as_nobody(groups, check):
    """Whether `check` passes in a child under another user. Everything it needs is imported already."""
    if (pid := os.fork()) == 0:
        try:
            os.setgroups(groups)
            os.setgid(pwd.getpwnam("nobody").pw_gid)
            os.setuid(pwd.getpwnam("nobody").pw_uid)
            check()
            os._exit(0)
        except BaseException as failure:
            os.write(2, repr(failure).encode())
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
def test_a_trainer_under_another_user_needs_only_the_socket(serve):
    group = grp.getgrnam("daemon")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o711)
        root = Root(folder).configure(
            server={"socket_group": group.gr_name, "socket": ".shardfeed/other.sock"}
        )
        root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 1}).calibration()
        root.numbered_shard("a.bin", 0, 900)
        (root / "tokenized").chmod(0o700)
        daemon = serve(root, umask=0o077)

        def read():
            client = Client(root, timeout=None)
            return digests([*client.calibration("v6"), *client.tokens(8)])

        expected = read()

        def member():
            assert read() == expected

        def outsider():
            with pytest.raises(AccessError, match=f"Join the group {group.gr_name}"):
                read()

        assert as_nobody([group.gr_gid], member)
        assert as_nobody([], outsider)
        daemon.stop()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="changing user needs root")
def test_only_the_sockets_group_reads_what_is_made_from_private_inputs(serve):
    group = grp.getgrnam("daemon")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        root = Root(folder).configure(
            server={"socket_group": group.gr_name},
            watch={"settle_seconds": 0.05, "rescan_seconds": 0.2},
            shards={"dtype": "uint32"},
            val={"docs_per_source": 1},
        )
        root.calibration()
        root.numbered_shard("a.bin", 0, 900)
        for path in root.path.glob("*v6*"):
            path.chmod(0o600)
        daemon = serve(root, umask=0o022)
        expected = digests(daemon.client.calibration("v6", run="one"))

        def has_the_shortcut():
            stream = Client(root, timeout=None).calibration("v6")
            assert digests(stream) == expected
            assert not stream._shortcut_failed

        def reads_only(*names):
            files = [path for path in root.path.rglob("*") if path.is_file()]

            def check():
                assert {path.name for path in files if os.access(path, os.R_OK)} == set(names)

            return as_nobody([], check)

        no_data = "shardfeed.toml", ".shardfeed-socket", "format", "lock"
        assert as_nobody([group.gr_gid], has_the_shortcut)
        assert reads_only(*no_data, "a.bin", "val.bin", "val.json")
        (root / "tokenized").chmod(0o700)
        until(lambda: reads_only(*no_data), what="the outputs to close")
        (root / "tokenized").chmod(0o755)
        until(lambda: reads_only(*no_data, "a.bin", "val.bin", "val.json"), what="them to open")

        root.configure(server={"socket_mode": "0600"})
        daemon.reload()
        assert stat.S_IMODE((root / ".shardfeed/store").stat().st_mode) == 0o700
        daemon.stop()


@pytest.mark.slow
def test_the_log_of_an_autostarted_daemon_is_closed_to_other_users(root, autostarts):
    Client(root, autostart=True).status()
    assert not (root / ".shardfeed/daemon.log").stat().st_mode & stat.S_IRWXO


@pytest.mark.slow
def test_the_sockets_mode_and_a_path_that_is_no_socket(root, serve):
    root.land("precious", b"data")
    refused = shardfeed("serve", root.configure(server={"socket": "precious"}))
    assert (refused.returncode, (root / "precious").read_bytes()) == (2, b"data")
    serve(root.configure(server={"socket": "feed.sock", "socket_mode": "0600"}))
    assert stat.S_IMODE((root / "feed.sock").stat().st_mode) == 0o600
    thief = Root(root.path.with_name("thief")).configure(server={"socket": str(root / "feed.sock")})
    assert mentions(shardfeed("serve", thief).stderr, "another process listens")


@pytest.mark.slow
def test_keygen(tmp_path):
    assert shardfeed("keygen", "a.b", cwd=tmp_path).returncode == 0
    secret = tmp_path / "a.b.key_secret"
    before = secret.read_bytes()
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    assert (shardfeed("keygen", "a.b", cwd=tmp_path).returncode, secret.read_bytes()) == (2, before)
    with pytest.raises(UsageError, match="no secret key"):
        Client(
            "tcp://127.0.0.1:1", server_key=tmp_path / "a.b.key", secret_key=tmp_path / "a.b.key"
        )


@pytest.mark.slow
def test_curve(root, tcp, serve, monkeypatch):
    for name in ("server", "allowed/friend", "stranger"):
        shardfeed("keygen", root / name)
    keys = {"secret_key": "server.key_secret", "allowed_keys": "allowed"}
    root.configure(server=keys).calibration()
    daemon = serve(root)
    expected = digests(daemon.client.calibration("v6", 300))

    def read(secret, server="server"):
        client = Client(
            tcp, None, server_key=root / f"{server}.key", secret_key=root / f"{secret}.key_secret"
        )
        return client.calibration("v6", 300, prefetch=1)

    assert digests(read("allowed/friend")) == expected
    with pytest.raises(AccessError, match="allowed_keys"):
        next(read("stranger"))
    with pytest.raises(AccessError, match="server_key"):
        next(read("allowed/friend", server="stranger"))
    with pytest.raises(AccessError, match="needs CURVE keys"):
        Client(tcp, None).status()

    withdrawn = read("allowed/friend")
    next(withdrawn)
    shutil.move(root / "stranger.key", root / "allowed" / "friend.key")
    daemon.reload()
    with pytest.raises(AccessError, match="allowed_keys"):
        list(withdrawn)
    monkeypatch.setenv("SHARDFEED_SERVER_KEY", str(root / "server.key"))
    monkeypatch.setenv("SHARDFEED_SECRET_KEY", str(root / "stranger.key_secret"))
    assert digests(Client(tcp).calibration("v6", 300)) == expected

    root.sections["server"] = {"bind": [tcp]}
    root.configure()
    daemon.reload()
    with pytest.raises(AccessError, match="without keys"):
        Client(tcp, None).status()


@pytest.mark.parametrize("value", [True, False])
def test_curve_on_loopback_is_refused_with_its_remedy(root, value):
    with pytest.raises(ConfigError, match=r"server.curve_on_loopback: .* Delete the line"):
        load_config(root.configure(server={"curve_on_loopback": value}).path)
