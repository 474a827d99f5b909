import pytest
import torch
import torch.nn.functional as F

from sppcls.ops import attention


@pytest.mark.parametrize("max_scores", [1, 100, 700, 2**21])
def test_chunked_attention_matches_pytorch_at_any_chunk_size(monkeypatch, max_scores):
    monkeypatch.setattr(attention, "MAX_SCORES_PER_CHUNK", max_scores)
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 17, 3, 5, 8).permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(query, key, value)
    torch.testing.assert_close(attention.compute_chunked_attention(query, key, value), expected)


def test_only_attention_with_default_options_at_inference_is_replaced(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(attention, "compute_chunked_attention", lambda *_: None)
    x = torch.randn(1, 2, 5, 8).bfloat16()

    def is_replaced(grad=False, **options):
        with torch.set_grad_enabled(grad), torch.autocast("cpu"), attention.select_attention_backend(x):
            return F.scaled_dot_product_attention(x, x, x, **options) is None

    assert is_replaced(attn_mask=None, dropout_p=0.0)
    for options in ({"grad": True}, {"attn_mask": x[0, 0, :, :5]}, {"is_causal": True}, {"scale": 2}):
        assert not is_replaced(**options)
