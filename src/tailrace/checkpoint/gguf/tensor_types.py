"""The types that a GGUF tensor can have."""

from typing import NamedTuple


class TensorType(NamedTuple):
    code: int
    name: str
    dtype: str
    block_values: int
    block_bytes: int


SUPPORTED = (
    TensorType(0, "F32", "float32", 1, 4),
    TensorType(1, "F16", "float16", 1, 2),
    TensorType(30, "BF16", "bfloat16", 1, 2),
    TensorType(8, "Q8_0", "q8_0", 32, 34),
    TensorType(2, "Q4_0", "q4_0", 32, 18),
    TensorType(3, "Q4_1", "q4_1", 32, 20),
    TensorType(6, "Q5_0", "q5_0", 32, 22),
    TensorType(7, "Q5_1", "q5_1", 32, 24),
    TensorType(12, "Q4_K", "q4_k", 256, 144),
    TensorType(13, "Q5_K", "q5_k", 256, 176),
    TensorType(14, "Q6_K", "q6_k", 256, 210),
    TensorType(20, "IQ4_NL", "iq4_nl", 32, 18),
    TensorType(39, "MXFP4", "mxfp4", 32, 17),
)
BY_CODE = {kind.code: kind for kind in SUPPORTED}
BY_DTYPE = {kind.dtype: kind for kind in SUPPORTED}

UNSUPPORTED_NAMES = {
    first_code + step: name
    for first_code, names in {
        4: "Q4_2 Q4_3",
        9: "Q8_1 Q2_K Q3_K",
        15: "Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S",
        21: "IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M",
        31: "Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8",
        40: "NVFP4 Q1_0 Q2_0 F8_E4M3",
    }.items()
    for step, name in enumerate(names.split())
}
