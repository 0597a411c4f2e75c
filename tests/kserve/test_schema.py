import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from tailrace.protocols.kserve.schema import DESCRIPTOR_SET, SERVICE

PARTLY_SERVED = {"ModelConfig", "ModelInput", "ModelOutput"}


def facts(field):
    kind = field.message_type or field.enum_type
    oneof = field.containing_oneof
    return field.number, field.type, field.is_repeated, kind and kind.full_name, oneof and oneof.name


def compare(ours, theirs):
    assert ours.full_name == theirs.full_name
    assert ours.GetOptions().map_entry == theirs.GetOptions().map_entry
    if ours.name not in PARTLY_SERVED:
        assert set(ours.fields_by_name) == set(theirs.fields_by_name)
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        assert facts(field) == facts(other), field.full_name
        if field.message_type:
            compare(field.message_type, other.message_type)
        if field.enum_type:
            numbers = [{each.name: each.number for each in one.enum_type.values} for one in (field, other)]
            assert numbers[0] == numbers[1]


def test_every_method_and_field_is_as_in_tritonclient():
    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    assert (SERVICE.full_name, len(SERVICE.methods)) == (theirs.full_name, 11)
    for method in SERVICE.methods:
        other = theirs.methods_by_name[method.name]
        assert method.client_streaming == other.client_streaming
        assert method.server_streaming == other.server_streaming
        compare(method.input_type, other.input_type)
        compare(method.output_type, other.output_type)


def test_the_descriptor_set_is_compiled_from_the_proto(tmp_path):
    compiled = tmp_path / "kserve.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", "tailrace=."]
    command = [*protoc, f"--descriptor_set_out={compiled}", "tailrace/kserve.proto"]
    subprocess.run(command, cwd=DESCRIPTOR_SET.parent, check=True)
    shipped, fresh = (FileDescriptorSet.FromString(path.read_bytes()) for path in (DESCRIPTOR_SET, compiled))
    assert shipped == fresh, "Run the command at the top of kserve.proto."


@pytest.mark.parametrize(
    "code",
    [
        "import tritonclient.grpc, tailrace.protocols.kserve.grpc",
        "import tailrace.protocols.kserve.grpc, tritonclient.grpc",
        "import sys, tailrace.protocols.kserve.rest; assert not {'grpc', 'google.protobuf'} & {*sys.modules}",
    ],
)
def test_imports_beside_tritonclient_and_without_grpc(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
