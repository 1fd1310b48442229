import pytest
from huggingface_hub import constants, hf_api

from tests.hub.mock_hub import MockHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points this process and its children at a mock hub, with empty caches and none of the developer's tokens."""
    server = MockHub()
    home = tmp_path / "huggingface"
    settings = {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": home, "XDG_CACHE_HOME": tmp_path / "cache"}
    for name, value in (settings | variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, str(value))
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(name, raising=False)
    # The client reads most of its variables when it is imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings |= {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.stop()


@pytest.fixture(params=["offline mode", "refused", "server error"])
def disconnect(request, hub, monkeypatch):
    """Gives a function that takes the hub away, in each of the ways that this happens."""
    return {
        "offline mode": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "refused": hub.stop,
        "server error": lambda: setattr(hub, "status", 503),
    }[request.param]
