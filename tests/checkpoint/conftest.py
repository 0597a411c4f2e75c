import pytest
from huggingface_hub import close_session, constants, get_session

from tests.checkpoint.mock_hub import MockHub


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    hub = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    # The library derives both of these from HF_ENDPOINT, at import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)

    def stay_on_the_mock(request):
        if not str(request.url).startswith(f"{hub.url}/"):
            pytest.fail(f"A request was about to go to {request.url}")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session()
    get_session().event_hooks["request"].insert(0, stay_on_the_mock)
    yield hub
    close_session()
    hub.stop()
