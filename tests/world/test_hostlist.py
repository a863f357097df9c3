import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_training.world.hostlist import expand_counts, expand_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("ash,elm[001,003],oak", "ash elm001 elm003 oak"),
        ("gpu-a-[08-11]", "gpu-a-08 gpu-a-09 gpu-a-10 gpu-a-11"),
        ("n[098-100]", "n098 n099 n100"),
        ("n[9-10]", "n9 n10"),
        ("n[3,1]", "n3 n1"),
        ("b[1-2]c[3-4]", "b1c3 b1c4 b2c3 b2c4"),
        ("a[01-03]-ib", "a01-ib a02-ib a03-ib"),
        (" a, b\n", "a b"),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize("text", ["", ",", "n[", "n]", "n[]", "n[[1]]", "n[3-1]", "n[a-b]", "n[1-]", "n[1,]"])
def test_malformed_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"brackets|no host|rising range"):
        expand_hosts(text)


@pytest.mark.parametrize(
    "text", ["n[1-999999999999999]", "a[1-9999]b[1-9999]c[1-9999]", "a[1-60000],b[1-60000]"]
)
def test_an_absurd_range_is_refused_before_it_is_expanded(text):
    with pytest.raises(ValueError, match="more than 100,000"):
        expand_hosts(text)


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    with pytest.raises(ValueError, match="more than 100,000"):
        expand_counts("1(x99999999999)")


@given(st.text("n0189[],-(x) \n", max_size=14))
def test_any_text_gives_a_list_or_a_value_error(text):
    for expand in (expand_hosts, expand_counts):
        try:
            items = expand(text)
        except ValueError:
            continue
        assert not set("".join(map(str, items))) & set("[], \n")
