"""Helpers for the tests of frozen files."""

import numpy as np
from safetensors.torch import load_file

# Relative tolerances. In int8, a last-bit difference between CPUs can move an activation by one quantization step.
TOLERANCES = {"fp32": 0.005, "int8": 0.05}
P_VALUE_TOLERANCE = 0.045  # one rank among 24 calibration images


def load_stored_weights(model, guard_path):
    """Return the user's `model` in evaluation mode, with the weights that the guard file holds."""
    tensors = load_file(guard_path)
    model.load_state_dict({key.removeprefix("model/"): tensors[key] for key in tensors if key.startswith("model/")})
    return model.eval()


def assert_scores_match(table, expected, precision):
    assert list(table.columns) == list(expected)
    for column, values in expected.items():
        if column in ("decision", "reason"):
            # A decision may differ only where int8 rounding has moved a p-value that is close to the false-alarm rate.
            is_stable = np.isclose(table["p_value"], expected["p_value"]) | (np.array(expected["p_value"]) > 0.15)
            is_stable |= precision == "fp32"
            assert table[column][is_stable].tolist() == np.array(values)[is_stable].tolist(), column
        elif not isinstance(values[0], float):
            assert table[column].tolist() == values, column
        elif column == "p_value":
            np.testing.assert_allclose(table[column], values, atol=P_VALUE_TOLERANCE)
        else:
            tolerance = TOLERANCES[precision]
            scale = np.median(np.abs(values)) if column.startswith("score") else 1
            np.testing.assert_allclose(table[column], values, rtol=tolerance, atol=tolerance * scale, err_msg=column)
