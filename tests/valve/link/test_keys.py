import base64
import hashlib
import os
import shutil
import subprocess

import pytest

from vllm_cc.cli import main
from vllm_cc.native import NATIVE_DIR

pytestmark = pytest.mark.skipif(
    not (NATIVE_DIR / "vllm-cc-link").exists(), reason="csrc/link was not built"
)


@pytest.fixture
def link(capsys):
    def link(*words):
        status = main(["link", *map(str, words)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return link


@pytest.fixture
def key(link, tmp_path):
    path = tmp_path / "a folder; $(x)" / "link.key"
    assert link("keygen", path)[0] == 0
    return path


def test_keygen_writes_a_private_file_and_prints_its_public_key(link, tmp_path):
    first, second = link("keygen", tmp_path / "a"), link("keygen", tmp_path / "b")
    assert first == link("pubkey", tmp_path / "a") != second
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_public_key_is_the_hash_that_openssl_gives(link, key):
    der = subprocess.check_output(["openssl", "pkey", "-in", key, "-pubout", "-outform", "DER"])
    assert base64.b64decode(link("pubkey", key)[1]) == hashlib.sha256(der).digest()


def test_keygen_never_overwrites(link, key, tmp_path):
    before = key.read_bytes()
    (tmp_path / "alias").symlink_to(key)
    (tmp_path / "dangling").symlink_to(tmp_path / "elsewhere")
    for path in (key, key.parent, tmp_path / "alias", tmp_path / "dangling"):
        status, message = link("keygen", path)
        assert (status, "exists" in message) == (2, True)
    assert key.read_bytes() == before
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_key_that_others_can_reach_is_refused(link, key, mode):
    key.chmod(mode)
    assert "chmod 600" in link("pubkey", key)[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_users_key_is_refused_unless_that_user_called_sudo(link, key, monkeypatch):
    os.chown(key, 4321, -1)
    assert "belongs to another user" in link("pubkey", key)[1]
    monkeypatch.setenv("SUDO_UID", "4321")
    assert link("pubkey", key)[0] == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not a key made by"),
        (lambda text: text * 100, "not a key made by"),
        (lambda text: text.replace("version 1", "version 2"), "version 2; this release reads 1"),
        (lambda text: text[:-60], "damaged"),
        (lambda text: text[:120] + text[120:128].swapcase()[::-1] + text[128:], "damaged"),
    ],
)
def test_a_damaged_key_is_refused(link, key, damage, message):
    key.write_text(damage(key.read_text()))
    status, printed = link("pubkey", key)
    assert (status, message in printed) == (2, True)


def test_what_is_no_file_is_refused(link, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a key" in link("pubkey", tmp_path / "pipe")[1]
    assert "Is a directory" in link("pubkey", tmp_path)[1]
    assert "keygen` makes one" in link("pubkey", tmp_path / "absent")[1]


def test_a_key_survives_windows_line_ends(link, key):
    expected = link("pubkey", key)
    key.write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    assert link("pubkey", key) == expected
