import json
from pathlib import Path

import pytest
import tomli_w

from agent_rl.methods.algorithm import Algorithm
from agent_rl.recipes.keys import all_keys, as_table, differences, flatten
from agent_rl.recipes.loading import _BUILT_IN, NO_DEFAULT_API_KEYS, default_folder, load_recipe, parse_overrides
from agent_rl.recipes.schema import Recipe
from agent_rl_proto.errors import UserError


def load(*assignments, source="search"):
    return load_recipe(source, parse_overrides(assignments))


def test_paths_are_relative_to_the_recipe_and_those_in_overrides_to_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project" / "base").mkdir(parents=True)
    (tmp_path / "project" / "recipe.toml").write_text("""
        model.name = "base"
        tasks.train = "questions.jsonl"
        tools = { use = ["search", "mine.py", "grpc://127.0.0.1:1"], search.corpus = "../passages.jsonl" }
        reward.use = "mine.py:score"
        replay.store = "sqlite:///elsewhere.db"
    """)
    monkeypatch.chdir(tmp_path)
    recipe = load("tasks.eval=held.jsonl", source="project/recipe.toml")
    assert (recipe.model.name, recipe.tasks.train) == (
        f"{tmp_path}/project/base",
        f"{tmp_path}/project/questions.jsonl",
    )
    assert recipe.tools.use == ["search", f"{tmp_path}/project/mine.py", "grpc://127.0.0.1:1"]
    assert recipe.reward.use == [f"{tmp_path}/project/mine.py:score"]
    assert (recipe.tools.search.corpus, recipe.tasks.eval) == (tmp_path / "passages.jsonl", f"{tmp_path}/held.jsonl")
    assert recipe.replay.store == "sqlite:///elsewhere.db"


def test_a_saved_recipe_names_openais_key_only_if_the_user_did(tmp_path):
    def saved_and_loaded(run_json, *assignments):
        recipe = load("user.url=http://127.0.0.1:1", "user.model=m", *assignments)
        (tmp_path / "recipe.toml").write_text(tomli_w.dumps(as_table(recipe)))
        (tmp_path / "run.json").write_text(json.dumps({"format_version": 2, "run_id": "a"} | run_json))
        return load(source=tmp_path / "recipe.toml").user.api_key_env

    assert saved_and_loaded({NO_DEFAULT_API_KEYS: True}) is None
    assert saved_and_loaded({NO_DEFAULT_API_KEYS: True}, "user.api_key_env=OPENAI_API_KEY") == "OPENAI_API_KEY"
    # Earlier releases saved that name as the default.
    assert saved_and_loaded({}, "user.api_key_env=OPENAI_API_KEY") is None
    assert saved_and_loaded({}, "user.api_key_env=MY_KEY") == "MY_KEY"


def test_a_tool_services_own_keys_are_treated_like_any_others(tmp_path):
    (tmp_path / "recipe.toml").write_text("""
        [tools.services.shop]
        use = ["shop.py"]
        token_file = "token"
        rate_limit = 20
    """)
    source = tmp_path / "recipe.toml"
    recipe = load(source=source)
    shop = recipe.tools.services["shop"]
    assert (shop.use, shop.token_file, shop.rate_limit) == ([f"{tmp_path}/shop.py"], tmp_path / "token", 20)
    changed = load("tools.services.shop.rate_limit=5", "tools.services.shop.prefix=my_", source=source)
    assert differences(recipe, changed) == {"tools.services.shop.prefix": ("", "my_")}
    with pytest.raises(UserError, match=r"Did you mean 'tools\.services\.NAME\.rate_limit'"):
        load("tools.services.shop.ratelimit=5", source=source)
    assert load("tools.services.shop.rate_limit=", source=source).tools.services["shop"].rate_limit is None


@pytest.mark.parametrize(
    "assignment",
    [
        "rollout_service.token=open-sesame",
        "rollout_service.token_env=open-sesame",
        "rollout_service.url=grpc://me:open-sesame@127.0.0.1:1",
        "tools.services.shop={use='grpc://127.0.0.1:1', token_env='open-sesame'}",
    ],
)
def test_a_token_in_a_recipe_is_refused_and_not_repeated(assignment):
    with pytest.raises(UserError) as error:
        load(assignment)
    assert "sesame" not in str(error.value)


def test_override_values_are_toml_and_plain_words_need_no_quotes():
    recipe = load("learn.learning_rate=1e-3", "reward.use=[f1, exact_match]", "learn.loss_params={clip_high=0.3}")
    assert (recipe.learn.learning_rate, recipe.reward.use) == (1e-3, ["f1", "exact_match"])
    assert recipe.learn.loss_params == {"clip_high": 0.3}


def test_a_recipe_with_no_task_file_starts_from_the_default_run(tmp_path):
    (tmp_path / "short.toml").write_text("learn.steps = 3")
    assert load(source=tmp_path / "short.toml") == load("learn.steps=3")
    assert load("tasks.train=mine.jsonl", source=tmp_path / "short.toml").tools.use == []


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("learn.stpes=3", "Unknown key 'learn.stpes'. Did you mean 'learn.steps'?"),
        ("lern.steps=3", "Unknown key 'lern.steps'. Did you mean 'learn.steps'?"),
        ("learn.group_size=3", "Did you mean 'rollout.group_size'?"),
        ("learn.steps=-1", "learn.steps = -1: Input should be greater than or equal to 0"),
        ("learn.learning_rate=nan", "learn.learning_rate = nan"),
        ("rollout.format=xml", "'hermes', 'tags' or 'line'"),
        ("rollout.top_p=0.9", "sampling distribution would differ"),
        ("learn.steps", "write section.key=value"),
        ("learn.steps.x=1", "'steps' is given both a value and keys"),
        ("learn.advantage=grop", "Did you mean 'grpo'?"),
        ("learn.advantage_params.gama=1", "Did you mean 'gamma'?"),
        ("learn.advantage_params.gamma=2", "gamma = 2: Input should be less than or equal to 1"),
    ],
)
def test_a_mistake_names_its_key(assignment, message):
    with pytest.raises(UserError) as error:
        Algorithm(load(assignment))
    assert message in str(error.value)


def test_a_mistake_in_a_file_names_the_file(tmp_path):
    path = tmp_path / "mine.toml"
    for text, message in [
        ("[learn]\nstep = 3", "mine.toml: Unknown key 'learn.step'"),
        ("\n[learn", "mine.toml is not valid TOML"),
    ]:
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            load(source=path)


@pytest.mark.parametrize(
    ("key", "value"),
    [("extends", "~\0"), ("model.name", "~\0/m"), ("tasks.train", "a\0.jsonl"), ("tools.use", ["mcp:python ~\0"])],
)
def test_a_null_character_in_a_path_is_named(key, value):
    with pytest.raises(UserError, match=f"{key} has a null character"):
        load_recipe({key: value})


def test_a_null_character_in_text_is_kept():
    assert load_recipe({"rollout.stop": ["\0"]}).rollout.stop == ["\0"]


def test_groups_of_one_are_refused_where_they_could_teach_nothing():
    with pytest.raises(UserError, match="every advantage would be 0"):
        Algorithm(Recipe(rollout={"group_size": 1}))


def test_only_the_same_run_gets_the_same_default_folder():
    folders = [default_folder("search", load(*change)) for change in ([], ["learn.steps=999"], ["seed=1"], ["seed=2"])]
    assert folders[0] == folders[1] == Path("runs/search")
    assert len(set(folders)) == 3


def test_the_saved_recipe_has_no_password():
    assert (
        as_table(load("replay.store=postgresql://me:p@ss@host/db"))["replay"]["store"] == "postgresql://me:***@host/db"
    )
    search = as_table(load("tools.search.url=http://me:secret@host:80/retrieve"))["tools"]["search"]
    assert search["url"] == "http://me:***@host:80/retrieve"


@pytest.mark.parametrize(
    ("entry", "saved"),
    [
        ("https://host/mcp?tavilyApiKey=hunter2&depth=2", "https://host/mcp?tavilyApiKey=***&depth=2"),
        ("mcp:https://host/sse?a=1&key=hunter2", "mcp:https://host/sse?a=1&key=***"),
        ("mcp:server --api-key hunter2 --port 1", "mcp:server --api-key '***' --port 1"),
        ("mcp:server --access-token=hunter2", "mcp:server '--access-token=***'"),
        ("mcp:env GITHUB_TOKEN=hunter2 server", "mcp:env 'GITHUB_TOKEN=***' server"),
        ("mcp:server postgresql://me:hunter2@host/db @me", "mcp:server 'postgresql://me:***@host/db' @me"),
        ("mcp:server --header 'Authorization: Bearer hunter2'", "mcp:server --header 'Authorization: ***'"),
    ],
)
@pytest.mark.parametrize("key", ["tools.use", "tools.services.mine.use"])
def test_the_saved_recipe_has_no_key_of_an_mcp_server(tmp_path, key, entry, saved):
    recipe = load_recipe("search", {key: [entry]})
    table = as_table(recipe)
    assert flatten(table)[key] == [saved]
    assert differences(Recipe.model_validate(table), recipe) == {}  # So the same command resumes the run.
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(table))
    with pytest.raises(UserError, match=f"Give it again with --set {key}="):
        load_recipe(tmp_path / "recipe.toml")
    assert flatten(load_recipe(tmp_path / "recipe.toml", {key: [entry]}).model_dump())[key] == [entry]


def test_arguments_that_hold_no_secret_are_saved_as_they_are():
    entries = [
        "mcp:server --max-tokens 5 --token-file mine --key-column id --no-password --port 1",
        "mcp:server --header 'Authorization: Bearer ${MY_TOKEN}'",
        "https://host/mcp?keyword=token",
    ]
    assert as_table(load_recipe("search", {"tools.use": entries}))["tools"]["use"] == entries


def test_a_page_s_changes_are_not_shown_to_an_agent_that_can_no_longer_see_the_page():
    with pytest.raises(UserError, match=r"rollout\.history would hide the page"):
        load("tools.browser.changes_only=true", "rollout.history=1", source="browser")
    assert load("tools.browser.changes_only=false", "rollout.history=1", source="browser").rollout.history == 1
    assert load("tools.browser.changes_only=true", "rollout.history=99", source="browser").rollout.history == 99


def test_every_key_has_a_description():
    assert [key for key, field, _ in all_keys() if not field.description] == []


def test_the_docs_name_every_built_in_recipe():
    page = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text("utf-8")
    assert [name for name in _BUILT_IN if f"`{name}`" not in page] == []


def test_a_recipe_extends_another_whose_paths_stay_relative_to_it(tmp_path, monkeypatch):
    (tmp_path / "common").mkdir()
    (tmp_path / "common" / "base.toml").write_text("""
        extends = "search-r1-8gpu"
        tasks.eval = "held.csv"
        learn = { steps = 7, loss_params = { clip_high = 0.3 } }
    """)
    (tmp_path / "mine.toml").write_text('extends = "common/base.toml"\nlearn.steps = 8\nengine.gpus = [5]')
    monkeypatch.chdir(tmp_path / "common")
    recipe = load("rollout.group_size=2", source=tmp_path / "mine.toml")
    assert (recipe.learn.steps, recipe.engine.gpus, recipe.rollout.group_size) == (8, [5], 2)
    assert (recipe.model.device, recipe.rollout.format, recipe.learn.clone_episodes) == ("cuda:0", "tags", 0)
    assert recipe.learn.loss_params == {"clip_low": 0.2, "clip_high": 0.3}
    assert recipe.tasks.eval == f"{tmp_path}/common/held.csv"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('extends = "other.toml"', "extends itself"),
        ('extends = ["search", 1]', "the name or the file of a recipe, or a list"),
        ('extends = "search-rl"', "mine.toml extends 'search-rl'.*Did you mean 'search-r1'"),
    ],
)
def test_a_mistake_in_extends_is_named(tmp_path, line, message):
    (tmp_path / "mine.toml").write_text(line)
    (tmp_path / "other.toml").write_text('extends = "mine.toml"')
    with pytest.raises(UserError, match=message):
        load(source=tmp_path / "mine.toml")


def test_an_empty_value_takes_back_an_optional_key():
    with pytest.raises(UserError, match='or set url = ""'):
        load("tools.search.corpus=/wiki.jsonl", source="search-r1")
    search = load("tools.search.corpus=/wiki.jsonl", "tools.search.url=", source="search-r1").tools.search
    assert (search.url, search.corpus) == (None, Path("/wiki.jsonl"))


def test_replacing_a_built_in_recipes_method_drops_its_parameters():
    assert load("learn.advantage=batch_td", source="textworld").learn.advantage_params == {"gamma": 0.5}
    learn = load("learn.advantage=grpo", source="textworld").learn
    assert learn.advantage_params == {}
    assert load("learn.advantage=rloo", source="search-r1").learn.loss_params == {"clip_low": 0.2, "clip_high": 0.2}


def test_a_recipe_that_extends_a_built_in_one_can_replace_its_method(tmp_path):
    def learn(text, *assignments):
        (tmp_path / "mine.toml").write_text(text)
        return load(*assignments, source=tmp_path / "mine.toml").learn

    (tmp_path / "base.toml").write_text('extends = "textworld"')
    assert learn('extends = "base.toml"').advantage_params == {"gamma": 0.5}
    assert learn('extends = "base.toml"', "learn.advantage=grpo").advantage_params == {}
    assert learn('extends = "base.toml"\nlearn.advantage = "grpo"').advantage_params == {}
    assert learn('extends = ["textworld", "tabular_q"]', "replay.sources=logs.db").advantage_params == {}
    own = 'extends = "browser-rl"\n[learn]\nsampler = "dapo"\nsampler_params.rounds = 3'
    assert learn(own).sampler_params == {"rounds": 3}
    assert learn('extends = "browser-rl"\nlearn.sampler = ""').sampler_params == {}
    own = 'extends = "textworld"\nlearn.advantage_params.gamma = 0.7'
    assert learn(own, "learn.advantage=tabular_q").advantage_params == {"gamma": 0.7}


def test_browser_rl_has_twice_the_warm_up_of_browser_and_no_demonstration_of_its_own_pages():
    browser, recipe = load(source="browser"), load(source="browser-rl")
    demonstrated, new = map(recipe.for_environment, ("demonstrated", "new"))
    assert (demonstrated.tasks.train, demonstrated.rollout.solver) == (browser.tasks.train, "miniwob")
    assert (recipe.learn.clone_episodes, new.rollout.solver) == (2 * browser.learn.clone_episodes, None)
    assert (demonstrated.tasks.eval, new.tasks.eval) == (None, recipe.tasks.eval)
