"""Model families. Each has a cheap `routing.py`, and a target that is imported only when chosen."""

from tailrace.models.bert import routing as _bert  # noqa: F401
from tailrace.models.checks import NoTarget
from tailrace.models.deepseek_v3 import routing as _deepseek_v3  # noqa: F401
from tailrace.models.deepseek_v32 import routing as _deepseek_v32  # noqa: F401
from tailrace.models.gemma3 import routing as _gemma3  # noqa: F401
from tailrace.models.gemma4 import routing as _gemma4  # noqa: F401
from tailrace.models.glm4_moe import routing as _glm4_moe  # noqa: F401
from tailrace.models.glm_moe_dsa import routing as _glm_moe_dsa  # noqa: F401
from tailrace.models.gpt_oss import routing as _gpt_oss  # noqa: F401
from tailrace.models.kimi_k25 import routing as _kimi_k25  # noqa: F401
from tailrace.models.llama import routing as _llama  # noqa: F401
from tailrace.models.minimax_m2 import routing as _minimax_m2  # noqa: F401
from tailrace.models.mistral import routing as _mistral  # noqa: F401
from tailrace.models.mixtral import routing as _mixtral  # noqa: F401
from tailrace.models.modernbert import routing as _modernbert  # noqa: F401
from tailrace.models.nemotron_h import routing as _nemotron_h  # noqa: F401
from tailrace.models.phi3 import routing as _phi3  # noqa: F401
from tailrace.models.qwen2 import routing as _qwen2  # noqa: F401
from tailrace.models.qwen3 import routing as _qwen3  # noqa: F401
from tailrace.models.qwen3_5 import routing as _qwen3_5  # noqa: F401
from tailrace.models.qwen3_moe import routing as _qwen3_moe  # noqa: F401
from tailrace.models.qwen3_next import routing as _qwen3_next  # noqa: F401
from tailrace.models.qwen3_vl import routing as _qwen3_vl  # noqa: F401
from tailrace.models.qwen4_exp import routing as _qwen4_exp  # noqa: F401
from tailrace.models.registry import registered_routes, resolve_target, routes
from tailrace.models.smollm3 import routing as _smollm3  # noqa: F401

__all__ = ["NoTarget", "registered_routes", "resolve_target", "routes"]
