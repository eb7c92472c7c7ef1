"""Language and speech models, with random weights."""

import os
from functools import partial

import torch
from torch import nn

from tools.recorder.gpu.programs.training import BF16, FP16, FUSED, trainer


def one_rank():
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store, device = torch.distributed.HashStore(), torch.device("cuda", 0)
    torch.distributed.init_process_group(
        "nccl", store=store, rank=0, world_size=1, device_id=device
    )


def from_config(auto, kind, dtype=None, attention=None, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    chosen = {"attn_implementation": attention} if attention else {}
    with torch.device("cuda"):
        return getattr(transformers, f"AutoModel{auto}").from_config(
            config, dtype=dtype or torch.float32, **chosen
        )


def decoder_sizes(width, inner, layers, heads, kv_heads, vocabulary, **more):
    return dict(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=16384,
        **more,
    )


def in_four_bits(model):
    import bitsandbytes as bnb

    for parent in list(model.model.layers.modules()):
        for name, old in list(parent.named_children()):
            if isinstance(old, nn.Linear):
                new = bnb.nn.Linear4bit(
                    old.in_features, old.out_features, False, BF16, quant_type="nf4", device="meta"
                )
                new.weight = bnb.nn.Params4bit(
                    old.weight.data, False, quant_type="nf4", module=new
                ).to("cuda")
                setattr(parent, name, new)
                del old.weight
    model.is_loaded_in_4bit = True


def eight_bit_adam(parameters):
    import bitsandbytes as bnb

    return bnb.optim.AdamW8bit(parameters, lr=1e-5)


def with_liger(*args, **options):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return language("llama", *args, **options)


def language(
    kind,
    sizes,
    batch,
    length,
    auto="ForCausalLM",
    dtype=None,
    attention=None,
    padded=False,
    lora=0,
    recompute=False,
    tf32=False,
    compile=None,
    wrap=None,
    four_bits=False,
    **options,
):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    model = from_config(auto, kind, dtype, attention, **sizes)
    model.config.use_cache = False
    ids = torch.randint(5, 30000, (batch, length), device="cuda")
    inputs = {"input_ids": ids, "labels": ids}
    if padded:
        lengths = torch.linspace(length // 2, length, batch, device="cuda")
        inputs["attention_mask"] = (torch.arange(length, device="cuda") < lengths[:, None]).long()
    if four_bits:
        in_four_bits(model)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    if wrap:
        one_rank()
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrap == "fsdp":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for part in [*model.model.layers, model]:
            fully_shard(part, mp_policy=MixedPrecisionPolicy(BF16, torch.float32))
    forward = torch.compile(model, mode=compile) if compile else model
    return trainer(model, lambda: forward(**inputs).loss, **options)


def generation(kind, sizes, batch, length, new, **options):
    model = from_config("ForCausalLM", kind, BF16, **sizes).eval()
    ids = torch.randint(5, 30000, (batch, length), device="cuda")
    fixed = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **fixed, **options)


def whisper(width, layers, heads, batch):
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in [("layers", layers), ("attention_heads", heads), ("ffn_dim", 4 * width)]
    }
    model = from_config("ForSpeechSeq2Seq", "whisper", d_model=width, **sizes)
    sound, text = (
        torch.randn(batch, 80, 3000, device="cuda"),
        torch.randint(5, 30000, (batch, 64), device="cuda"),
    )
    return trainer(
        model, lambda: model(input_features=sound, labels=text).loss, autocast=FP16, clip=True
    )


LLAMA_1B = decoder_sizes(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True)
LLAMA_8B = decoder_sizes(4096, 14336, 32, 32, 8, 128256)
LLAMA_SMALL = decoder_sizes(1024, 4096, 6, 16, 4, 32000)
QWEN3_600M = decoder_sizes(1024, 3072, 28, 16, 8, 151936, head_dim=128, tie_word_embeddings=True)
MIXTRAL_SMALL = decoder_sizes(1024, 3584, 8, 16, 4, 32000, num_local_experts=8)
T5_BASE = {
    "d_model": 768,
    "d_ff": 3072,
    "num_layers": 12,
    "num_heads": 12,
    "decoder_start_token_id": 0,
}


PROGRAMS = {
    "gpt2_fp32": partial(language, "gpt2", {}, 4, 1024),
    "gpt2_tf32": partial(language, "gpt2", {}, 4, 1024, tf32=True),
    "gpt2_bf16": partial(language, "gpt2", {}, 8, 1024, autocast=BF16, optimizer=FUSED, clip=True),
    "gpt2_ddp": partial(language, "gpt2", {}, 8, 1024, autocast=BF16, wrap="ddp"),
    "bert_padded_fp16": partial(
        language, "bert", {}, 32, 384, auto="ForMaskedLM", padded=True, autocast=FP16, clip=True
    ),
    "t5_base_bf16": partial(language, "t5", T5_BASE, 8, 512, auto="ForSeq2SeqLM", autocast=BF16),
    "llama_1b_bf16": partial(
        language, "llama", LLAMA_1B, 2, 2048, dtype=BF16, optimizer=FUSED, clip=True
    ),
    "llama_1b_fsdp": partial(language, "llama", LLAMA_1B, 1, 2048, wrap="fsdp"),
    "llama_8b_lora": partial(
        language, "llama", LLAMA_8B, 1, 2048, dtype=BF16, lora=16, recompute=True
    ),
    "llama_8b_qlora": partial(
        language,
        "llama",
        LLAMA_8B,
        1,
        2048,
        dtype=BF16,
        lora=16,
        recompute=True,
        four_bits=True,
        optimizer=eight_bit_adam,
    ),
    "liger_llama_1b": partial(with_liger, LLAMA_1B, 4, 2048, dtype=BF16, optimizer=FUSED),
    "qwen3_eager_attention": partial(
        language, "qwen3", QWEN3_600M, 2, 1024, dtype=BF16, attention="eager"
    ),
    "mixtral_small_bf16": partial(language, "mixtral", MIXTRAL_SMALL, 4, 1024, dtype=BF16),
    "llama_1b_generate": partial(
        generation, "llama", LLAMA_1B, 8, 512, 8, do_sample=True, top_p=0.9
    ),
    "llama_8b_prefill": partial(generation, "llama", LLAMA_8B, 4, 4096, 1),
    "whisper_small_fp16": partial(whisper, 768, 12, 12, 8),
    "compiled_gpt2": partial(
        language, "gpt2", {}, 8, 1024, autocast=BF16, optimizer=FUSED, compile="default"
    ),
    "compiled_llama": partial(
        language, "llama", LLAMA_SMALL, 8, 2048, dtype=BF16, compile="default"
    ),
    "compiled_flex_attention": partial(
        language, "llama", LLAMA_SMALL, 2, 8192, dtype=BF16, attention="flex_attention"
    ),
}
