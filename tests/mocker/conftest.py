import json
import shutil

import pytest


@pytest.fixture(scope="session")
def weightless(smol, tmp_path_factory):
    """SmolLM2's tokenizer, under the config of a family that no target serves."""
    folder = tmp_path_factory.mktemp("weightless")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(smol / name, folder / name)
    config = {
        "architectures": ["UnheardOfForConditionalGeneration"],
        "eos_token_id": 2,
        "text_config": {"vocab_size": 49200, "max_position_embeddings": 1024},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
