import pyarrow as pa
import pytest

needs_null_tensors = pytest.mark.skipif(pa.cpp_version_info.major < 26, reason="pyarrow 25 cannot read a null tensor")
