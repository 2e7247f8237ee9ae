import numpy as np
import pytest

import jgraph as jg
from jgraph.data import Text, batches
from tests.data.models import taking, write_tokenizer

TOKENS = (("N", "T"), "int64")
CACHE = {f"past_key_values.0.{part}": ("N", 3, "P", 4) for part in ("key", "value")}
DECODER = taking(input_ids=TOKENS, attention_mask=(("N", "P+T"), "int64"), position_ids=TOKENS, **CACHE)
ENCODER = taking(input_ids=TOKENS, attention_mask=TOKENS, token_type_ids=TOKENS)
IDS = np.arange(10).reshape(2, 5)


@pytest.mark.parametrize("data", [IDS, {"input_ids": IDS}, [IDS], (IDS, np.arange(2))])
def test_token_ids_are_enough(data):
    (batch,) = batches(DECODER, data)
    assert set(batch.inputs) == set(DECODER.inputs)
    np.testing.assert_array_equal(batch.inputs["attention_mask"], np.ones((2, 5), np.int64), strict=True)
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4]] * 2
    assert batch.inputs["past_key_values.0.key"].shape == (2, 3, 0, 4)


def test_what_is_supplied_follows_what_is_given():
    (padded,) = batches(DECODER, {"input_ids": IDS[:1], "attention_mask": [[0, 0, 1, 1, 1]]})
    assert padded.inputs["position_ids"].tolist() == [[0, 0, 0, 1, 2]]
    (later,) = batches(DECODER, {"input_ids": IDS, **dict.fromkeys(CACHE, np.ones((2, 3, 7, 4)))})
    assert later.inputs["attention_mask"].shape == (2, 12)
    assert later.inputs["position_ids"][0].tolist() == [7, 8, 9, 10, 11]


def test_a_merged_decoder_takes_the_branch_without_a_cache():
    cache = {"past_key_values.0.encoder.key": ("N", 3, "E", 4)}
    given = {"input_ids": TOKENS, "encoder_hidden_states": ("N", "E", 4)}
    data = {"input_ids": IDS, "encoder_hidden_states": np.ones((2, 6, 4))}
    first, second = batches(taking(**given, **cache, use_cache_branch=((1,), "bool")), data)
    assert first.inputs["use_cache_branch"].tolist() == [False]
    assert second.inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9]]
    with pytest.raises(jg.Error, match=r"encoder\.key"):
        batches(taking(**given, **cache), data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"input_ids": IDS, "mask": IDS}, "Rename the right one to 'attention_mask'"),
        ({"input_ids": IDS, "past_key_values.0.key": np.ones((2, 3, 1, 4))}, r"0\.value"),
        ((IDS, IDS), "Pass a dict"),
    ],
)
def test_nothing_is_supplied_in_place_of_what_the_user_meant_to_give(data, message):
    with pytest.raises(jg.Error, match=message):
        batches(DECODER, data)


def test_text_is_passages_for_a_decoder_and_lines_for_an_encoder(tmp_path):
    tokenizer = write_tokenizer(tmp_path, ["[PAD]", "a", "b", "c"])
    (tmp_path / "text.txt").write_bytes("\ufeffa b c a\r\n\r\nc b\r\nb".encode())
    (passages,) = batches(DECODER, Text(tmp_path / "text.txt", tokenizer, length=3))
    assert passages.inputs["input_ids"].tolist() == [[1, 2, 3], [1, 3, 2]]
    (lines,) = batches(ENCODER, Text(tmp_path / "text.txt", tmp_path, length=3))
    assert lines.inputs["input_ids"].tolist() == [[1, 2, 3], [3, 2, 0], [2, 0, 0]]
    assert lines.inputs["attention_mask"].sum(1).tolist() == [3, 2, 1]
    assert not lines.inputs["token_type_ids"].any()
    with pytest.raises(jg.Error, match=r"tokenizer .*text\.txt"):
        batches(DECODER, Text(tmp_path / "text.txt", tmp_path / "text.txt"))
