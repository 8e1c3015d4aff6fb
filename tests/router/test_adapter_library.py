"""Names for adapters, from the flag and from the file."""

import asyncio
import json
import shutil
import threading

import pytest
from huggingface_hub import constants

from kvbaton.errors import SetupError
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton.protocol.messages import FetchAdapter
from kvbaton_cli.commands.model_flags import parse_lora_module
from kvbaton_router.adapters.library import AdapterLibrary
from kvbaton_router.api.catalog import Catalog
from kvbaton_router.tenants.file import Tenant
from tests.router.rig import pool_of
from tests.support.adapters import content_of, save_adapter
from tests.support.templates import served
from tests.support.tiny_model import edit_json


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny, folder)
    return folder


def library_of(models, *flags, path=None):
    return AdapterLibrary(models, [parse_lora_module(each) for each in flags], path)


def test_one_from_the_hub_is_the_same_as_one_from_a_folder(tiny, saved, tmp_path, monkeypatch):
    repository = tmp_path / "models--team--adapter"
    shutil.copytree(saved, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = served(tiny)
    library = library_of([model], "hub=team/adapter", f"local={saved}")
    assert library.by_name["hub"] is library.by_name["local"]
    adapter, content = content_of(saved, model.config)
    piece = library.copies["tiny"].answer(FetchAdapter(adapter.digest, 0))
    assert (piece.data, piece.final) == (content, True)


def test_with_several_models_an_adapter_finds_its_base_or_says_why_not(tiny, tiny_copy, saved):
    models = [
        served(tiny_copy, served_model_name="first"),
        served(tiny, served_model_name="second"),
    ]
    assert library_of(models, f"a={saved}").by_name["a"].model is models[1]
    named = json.dumps({"name": "a", "path": str(saved), "base_model_name": "first"})
    assert library_of(models, named).by_name["a"].model is models[0]
    with pytest.raises(SetupError, match=r"'a' is refused.*base_model_name to one of 'first'"):
        library_of([models[0], served(tiny_copy)], f"a={saved}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["tiny={}"], "has that name"),
        (["a={}", "a={}"], "has that name"),
        (["a=/no/such"], "not a folder"),
        (["{}"], "NAME=PATH"),
        (["a="], "NAME=PATH"),
    ],
)
def test_a_bad_flag_stops_the_start(tiny, saved, flags, cause):
    with pytest.raises(SetupError, match=cause):
        library_of([served(tiny)], *(each.format(saved) for each in flags))


def test_a_bad_entry_of_the_file_harms_no_other_and_a_replaced_copy_lasts_while_it_is_held(
    tiny, saved, tmp_path, caplog
):
    folder, path = shutil.copytree(saved, tmp_path / "own"), tmp_path / "adapters.yaml"
    path.write_text(f"adapters: [{{name: bad, path: /no/such}}, {{name: a, path: '{folder}'}}]")
    library = library_of([served(tiny)], path=path)

    def digest_after_update():
        asyncio.run(library.update())
        assert list(library.by_name) == ["a"]
        return library.by_name["a"].adapter.digest

    def can_fetch(digest):
        return bool(library.copies["tiny"].answer(FetchAdapter(digest, 0)).data)

    first = digest_after_update()
    held = library.by_name["a"]
    edit_json(folder / "adapter_config.json", lora_alpha=123)
    second = digest_after_update()
    edit_json(folder / "adapter_config.json", use_dora=True)
    assert digest_after_update() == second != first
    assert library.num_faults() == 2
    assert [each.partition(":")[0] for each in caplog.messages if "refused" in each] == [
        "the adapter 'bad' is refused",
        "the adapter 'a' is refused",
    ]
    assert can_fetch(first)
    edit_json(folder / "adapter_config.json", use_dora=False, lora_alpha=45)
    third = digest_after_update()
    assert can_fetch(first)
    del held
    assert [can_fetch(each) for each in (first, second, third)] == [False, True, True]


def test_the_default_among_a_tenants_adapters_does_not_depend_on_which_was_loaded_first(
    tiny, saved
):
    model, tenant = served(tiny), Tenant("tuned", models=("a", "b"))
    for names in ("ab", "ba"):
        library = library_of([model], *(f"{name}={saved}" for name in names))
        assert Catalog([pool_of(model)], library).find(None, tenant).name == "a"


def test_a_silent_hub_holds_up_no_folder(tiny, saved, tmp_path, monkeypatch):
    path, answered = tmp_path / "adapters.yaml", threading.Event()
    entries = [{"name": str(number), "path": f"team/{number}"} for number in range(9)]
    path.write_text(json.dumps({"adapters": [*entries, {"name": "a", "path": str(saved)}]}))
    find = PeftAdapter.find

    def find_slowly(location, revision):
        if location.startswith("team/"):
            answered.wait(60)
        return find(str(saved), revision)

    monkeypatch.setattr(PeftAdapter, "find", find_slowly)
    library = library_of([served(tiny)], path=path)

    async def until_it_has(count):
        async with asyncio.timeout(20):
            while len(library.by_name) < count:
                await library.update(wait_s=0)

    async def run():
        await until_it_has(1)
        assert list(library.by_name) == ["a"]
        answered.set()
        await until_it_has(10)

    asyncio.run(run())
