import shutil

from tailrace.checkpoint.lora import PeftAdapter, content_key
from tests.checkpoint.mock_hub import REPO
from tests.support.adapters import write_adapter
from tests.support.toy import save_toy


def test_an_adapter_comes_from_the_hub_and_then_from_any_clients_cache(empty_hub, tmp_path):
    folder = write_adapter(tmp_path / "a", save_toy(tmp_path / "toy"))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    commit = empty_hub.publish(files | {"adapter_model.bin": b"a pickle"})
    expected = content_key(PeftAdapter(str(folder)).read())
    assert content_key(PeftAdapter(REPO).read()) == expected
    assert empty_hub.downloads() == files.keys()

    shutil.rmtree(cache := tmp_path / "cache/models--owner--model")
    shutil.copytree(folder, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    empty_hub.refs.clear()
    assert content_key(PeftAdapter(REPO).read()) == expected
