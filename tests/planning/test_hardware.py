import pytest

from rowmill.backends.cpu.limits import Rates
from rowmill.errors import RefusedError
from rowmill.planning.hardware import GPUS, Hardware, at_peak, parse_hardware


@pytest.mark.parametrize("text", ["24GB,1008GB/s,165TFLOP/s", "165 tflops; 24 GB; 1.008 TB/s"])
def test_hardware_takes_figures_of_ones_own(text):
    assert parse_hardware(text) == Hardware("your GPU", 24 * 10**9, 1008e9, 165e12)


def test_hardware_takes_a_name_as_people_write_it():
    assert parse_hardware("h100") == parse_hardware("NVIDIA H100 SXM") == GPUS["H100"]


@pytest.mark.parametrize("text", ["", "H1000", "24GB,1008GB/s", "0GB,1GB/s,1TFLOPS", "1GB,2GB,3GB"])
def test_other_hardware_is_refused_with_the_names_and_an_example(text):
    with pytest.raises(RefusedError, match=r"T4, A40, A100, H100, H200.*24GB,1008GB/s"):
        parse_hardware(text)


@pytest.mark.parametrize(("matmul", "instruction"), [(3, 5), (5, 3)])
def test_the_peak_is_the_highest_rate_that_was_measured(matmul, instruction):
    assert at_peak(Rates(1, matmul, 2, instruction)) == Rates(1, 5, 5, 5)
