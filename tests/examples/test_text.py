import codecs
import gzip
import unicodedata

import numpy as np
import pytest

from distopt.examples import help_text, read_text

TEXT = "A naïve café,\n\n\tand “quotes” for €5.\n"

SAVED_AS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": codecs.BOM_UTF8 + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "crlf converted twice": TEXT.replace("\n", "\r\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "notepad's unicode": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "utf-16 big-endian with no mark": TEXT.encode("utf-16-be"),
    "utf-32": codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"),
    "utf-32 big-endian": codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
    "dos end-of-file mark": TEXT.encode() + b"\x1a",
}

BINARY = {
    "gzip": gzip.compress(TEXT.encode()),
    "zeros": bytes(100),
    "noise": np.random.default_rng(0).bytes(4096),
    "16-bit integers": np.arange(1000, dtype="<i2").tobytes(),
    "text, then zeros": TEXT.encode() * 1000 + bytes(2),
}


@pytest.fixture
def save(tmp_path):
    def save(data):
        path = tmp_path / "text.txt"
        path.write_bytes(data)
        return path

    return save


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_reads_as_the_clean_text(form, save):
    assert read_text(save(SAVED_AS[form])) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_text_in_another_script(encoding, save):
    text = "Привет, мир! 你好 🙂\n"
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, мир! 你好 🙂", "Привет", "你好世界"])
def test_another_script_with_no_mark_needs_its_encoding(text, encoding, save):
    path = save((text + "\n").encode(encoding))
    with pytest.raises(ValueError, match="in another encoding.*give its encoding.*utf-16-le"):
        read_text(path)
    assert read_text(path, encoding=encoding) == text + "\n"


def test_an_older_encoding_is_not_guessed(save):
    path = save(("plain\n" + TEXT).encode("cp1252"))
    with pytest.raises(ValueError, match=r"line 2 is not utf-8 text.*cp1252"):
        read_text(path)
    assert read_text(path, encoding="cp1252") == "plain\n" + TEXT


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_named(encoding, save):
    with pytest.raises(ValueError, match=f"'{encoding}' is not a text encoding"):
        read_text(save(b"words"), encoding=encoding)


@pytest.mark.parametrize("data", [b"", b" \r\n\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_is_refused(data, save):
    with pytest.raises(ValueError, match="text.txt' is empty"):
        read_text(save(data))


@pytest.mark.parametrize("kind", BINARY)
def test_a_binary_file_is_refused(kind, save):
    with pytest.raises(ValueError, match="text.txt' is a binary file"):
        read_text(save(BINARY[kind]))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        read_text(tmp_path / "missing.txt")


def test_the_help_text_is_long_enough_not_to_be_learnt_by_heart():
    assert len(help_text()) > 300_000
