"""Models keep the fingerprints that the first release gave them, unless their tokens change."""

import msgspec
import pytest

from kvbaton.executor import probes, sample_params
from kvbaton.kernels.cpu.backend import CpuBackend, instruction_sets
from kvbaton.kernels.reference.backend import ReferenceBackend
from kvbaton.models import architecture, rope
from kvbaton.models.families import FAMILIES
from kvbaton.protocol.fingerprint import Fingerprint
from tests.upgrade import golden

RELEASED = golden.recorded("fingerprints")


def changed_fields(name, folder):
    found = golden.fingerprint(name, folder)
    assert found.keys() == RELEASED[name].keys()
    return [field for field, value in found.items() if value != RELEASED[name][field]]


@pytest.mark.parametrize("name", golden.MODELS)
def test_each_family_and_option_keeps_its_fingerprint_on_every_instruction_set(name, tmp_path):
    for isa in instruction_sets():
        assert golden.fingerprint(name, tmp_path, isa) == RELEASED[name], isa


@pytest.mark.parametrize("name", golden.REAL_MODELS)
def test_the_real_model_keeps_its_fingerprint(name):
    assert golden.real_fingerprint(name) == RELEASED[name]


@pytest.mark.parametrize(
    "name", ["llama, float16, tied", "llama, float32", "--dtype float16", "--quantization int8"]
)
def test_weights_that_are_not_bfloat16_keep_it_with_no_flag(name, tmp_path):
    assert golden.fingerprint(name, tmp_path, activation_dtype="auto") == RELEASED[name]


def test_every_family_has_a_recorded_fingerprint():
    assert {model.get("family", "llama") for model in golden.MODELS.values()} == set(FAMILIES)
    assert golden.MODELS.keys() <= RELEASED.keys(), "run python -m tests.upgrade.golden"


def test_the_fingerprint_has_no_field_that_a_released_router_would_drop():
    assert list(Fingerprint.__struct_fields__) == list(RELEASED["llama"])


@pytest.mark.parametrize(
    ("module", "name", "field"),
    [
        (architecture, "Architecture", "config"),
        (architecture, "Experts", "config"),
        (rope, "Rope", "rope"),
    ],
)
def test_a_new_setting_counts_only_where_it_differs_from_its_default(
    module, name, field, tmp_path, monkeypatch
):
    def add_settings(**values):
        """As a later release would, whose reading of config.json then finds `values`."""

        def take_values(self):
            for setting, value in values.items():
                msgspec.structs.force_setattr(self, setting, value)

        settings = [("soft_cap", float, 0.0), ("sinks", list, [])]
        extended = msgspec.defstruct(
            name, settings, bases=(original,), namespace={"__post_init__": take_values}
        )
        monkeypatch.setattr(module, name, extended)
        if name == "Experts":
            shape = msgspec.defstruct(
                "Architecture", [("experts", extended)], bases=(architecture.Architecture,)
            )
            monkeypatch.setattr(architecture, "Architecture", shape)

    original, digests = getattr(module, name), set()
    add_settings()
    assert changed_fields("mixtral", tmp_path) == []
    for values in ({"soft_cap": 30.0}, {"soft_cap": 50.0}, {"sinks": [1]}):
        add_settings(**values)
        assert changed_fields("mixtral", tmp_path) == [field]
        digests.add(golden.fingerprint("mixtral", tmp_path)[field])
    assert len(digests) == 3


@pytest.mark.parametrize(
    "ignored",
    [
        {"top_k": 0},
        {"top_p": 1.0},
        {"min_p": 0.0},
        {"temperature": 1.0},
        {"repetition_penalty": 1.0},
        {"frequency_penalty": 0.0},
        {"presence_penalty": 0.0},
        {"logit_bias": ()},
        {"min_tokens": 0},
        {"seed": 0},
        {"choice": 0},
        {"logprobs": None},
    ],
    ids=lambda ignored: next(iter(ignored)),
)
def test_a_sampler_that_ignores_a_parameter_gets_another_fingerprint(
    ignored, tmp_path, monkeypatch
):
    def next_token_params(tokens, prompt_len, sampling):
        return sample_params.next_token_params(
            tokens, prompt_len, msgspec.structs.replace(sampling, **ignored)
        )

    monkeypatch.setattr(probes, "next_token_params", next_token_params)
    assert changed_fields("llama", tmp_path) == ["probe"]


def test_the_sampler_probe_is_the_same_on_each_back_end_and_for_any_vocabulary():
    back_ends = [ReferenceBackend(), *(CpuBackend(2, isa) for isa in instruction_sets())]
    found = {probes.probe_sampler(each, vocab) for each in back_ends for vocab in (5, 151_936)}
    assert len(found) == 1


@pytest.mark.triton
def test_the_sampler_probe_is_the_same_in_the_gpu_kernels():
    from tests.kernels.cuda.devices import new_backend

    assert probes.probe_sampler(new_backend(), 301) == probes.probe_sampler(CpuBackend(1), 301)


@pytest.mark.parametrize(
    ("rule", "other"),
    [('"maximum": 120', '"maximum": -2'), ("[lazy]", ""), ('"date"', '"unheard-of"')],
)
def test_an_llguidance_that_masks_differently_gets_another_fingerprint(
    rule, other, tmp_path, monkeypatch, caplog
):
    def other_matcher(tokenizer, grammar, **options):
        return matcher(tokenizer, grammar.replace(rule, other), **options)

    matcher = probes.LLMatcher
    monkeypatch.setattr(probes, "LLMatcher", other_matcher)
    assert changed_fields("llama", tmp_path) == ["probe"]
    assert "the installed llguidance allows other tokens" in caplog.text
