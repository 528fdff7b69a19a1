import io
import json

import psutil
import pytest
from PIL import Image

from agent_rl_proto.records import Message, Task
from agent_rl_tools import ToolResult, ToolUnavailable
from agent_rl_tools.browser.service import BrowserService
from agent_rl_tools.browser.settings import BrowserSettings
from agent_rl_tools.browser.solvers import solve
from benchmarks import bench_browser

pytestmark = pytest.mark.outside

WIDGETS = """Address: /widgets
[1] button Inner
[2] clickable Shadow
[3] button Ask
[4] link Tab
[5] link File
[6] select Size = "Small" of Small | Large | Huge
[7] checkbox Styled
[8] button Off (disabled)
[9] textbox Word
[10] button Under
[11] button Twin
[12] button Twin
(more below)
Do it."""
SOLVED = "click-button click-link click-option click-checkboxes choose-list enter-text enter-password login-user"


async def test_every_action_works_through_frames_shadow_roots_dialogs_and_tabs(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/widgets") as player:
        assert player.first.text == WIDGETS
        refused = {
            "There is no such element.": await player.click(element=99),
            "Several elements have that name. Use 11 or 12.": await player.click(element="Twin"),
            "That element is disabled.": await player.click(element="Off"),
            "That element is covered by something else.": await player.click(element="Under"),
            "That element takes no text.": await player.type(element="Ask", text="x"),
            "That list has no such option.": await player.select(element="Size", option="Tiny"),
            "That option is disabled.": await player.select(element="Size", option="Huge"),
            "There is no page before this one.": await player.back(),
            "Nothing scrolls further up.": await player.scroll(direction="up"),
            "There is no clipboard.": await player.press(key="Control+v"),
            'That did not work: Unknown key: "Nope".': await player.press(key="Control+Nope"),
        }
        for message, result in refused.items():
            assert (result.text.splitlines()[0], result.is_error) == (message, True)
            assert result.state_key == player.first.state_key

        assert "[1] button Inner pressed" in (await player.click(element=1)).text
        assert "[2] clickable Shadow pressed" in (await player.click(element="Shadow")).text
        asked = (await player.click(element="[3]")).text
        assert "A dialog was accepted: Sure?" in asked and "Answer true" in asked
        assert 'Size = "Large"' in (await player.select(element=6, option="Large")).text
        assert "Styled (checked" in (await player.click(element="Styled")).text
        assert 'Word = "héllo" (focused)' in (await player.type(element="Word", text="héllo")).text
        assert "Sent héllo" in (await player.press(key="Enter")).text

        assert (await player.click(element="Tab")).text == "A new tab opened.\nAddress: /other\nThe other page"
        assert "Sent héllo" in (await player.back()).text
        assert "Sent héllo" in (await player.click(element="File")).text
        assert (await player.scroll(direction="down")).text.endswith("(more above)\nThe end")
        assert (await player.navigate(url="other")).text.endswith("Address: /other\nThe other page")
        assert "Address: /widgets" in (await player.back()).text
        assert (await player.finish()).done


async def test_an_element_is_found_by_its_role_if_that_is_unambiguous(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/widgets") as player:
        refused = {
            "Several elements have that role. Use 4 or 5.": "link",
            "Several elements have that role and name. Use 11 or 12.": "button Twin",
            "There is no such element.": "link Inner",
        }
        for message, element in refused.items():
            assert (await player.click(element=element)).text.splitlines()[0] == message
        assert "[1] button Inner pressed" in (await player.click(element="button Inner")).text
        assert 'Word = "hello"' in (await player.type(element="textbox", text="hello")).text


async def test_a_name_takes_precedence_over_a_role(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/odd") as player:
        assert '[5] textbox textarea = "x"' in (await player.type(element="textarea", text="x")).text


async def test_an_editable_item_is_typed_in_and_a_hidden_list_is_chosen_from_by_its_label(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/odd") as player:
        assert '[1] textbox = "Milk"' in player.first.text
        assert '[2] select Size = "Large"' in (await player.select(element="Size", option="Large")).text
        assert '[1] textbox = "Tea"' in (await player.type(element=1, text="Tea")).text


async def test_a_field_for_several_lines_is_told_apart_from_one_for_a_single_line(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/odd") as player:
        assert "[3] textbox Title\n[4] textarea Notes\n" in player.first.text
        assert '[4] textarea Notes = "a\\nb"' in (await player.type(element="Notes", text="a\nb")).text


async def test_tabs_separate_the_cells_of_a_table_and_nothing_else(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/table") as player:
        assert player.first.text.splitlines()[1:-1] == [
            "First name\tLast name\tCity",
            "Mary Ann\tLee\tNew York",
            "\tAnn Lee\tYork",
            "Mary",
            "[1] button Edit",
            "[2] button Add",
            "Kim",
            "Leeds",
            "[3] clickable Open row",
        ]


async def test_a_control_that_opens_says_whether_it_is_open(browser, app):
    async with browser(origins=[app.url], actions=["click"]) as episode, episode(url="/folders") as player:
        assert player.first.text.splitlines()[1:-1] == [
            "[1] button Menu (collapsed)",
            "[2] button Filters (expanded)",
            "[3] button Help (collapsed)",
            "[4] clickable Letters (collapsed)",
            "[5] button Delete",
            "[6] clickable Notes",
        ]
        await player.click(element="Help")
        missing = await player.click(element="Draft")
        assert missing.text.splitlines()[0] == "There is no such element. It may be inside Menu or Letters."
        assert (await player.click(element="Letters")).text.splitlines()[3:] == [
            "[3] button Help (expanded)",
            "Ask us.",
            "[4] clickable Letters (expanded)",
            "[5] button Delete",
            "[6] clickable Draft",
            "[7] clickable Notes",
        ]


async def test_only_what_is_really_closed_is_hidden_or_marked(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/closed") as player:
        assert player.first.text.splitlines()[1:-1] == [
            "An inline word",
            "[1] button Help (collapsed)",
            "[2] clickable Letters (collapsed)",
            "[3] clickable Delete",
            "[4] clickable Notes (expanded)",
            "[5] clickable More",
        ]


async def test_solving_another_miniwob_page_earns_nothing(browser):
    async with browser(settle_s=0) as episode, episode(miniwob="login-user") as player:
        await player.navigate(url="click-test.html")
        assert not (await player.click(element="START")).is_error
        solved = await player.click(element="Click Me!")
        assert (solved.is_error, solved.done, await player.score()) == (False, False, 0)


async def test_nothing_reaches_another_origin(browser, app, outside, tmp_path):
    (tmp_path / "own.txt").write_text("private")
    async with browser(origins=[app.url]) as episode, episode(url="/leaky") as player:
        for name in ("Link", "Redirect", "Tab"):
            text = (await player.click(element=name)).text
            assert f"{outside.url} is blocked." in text and "Address: /leaky" in text, name
        disguised = [f"{outside.url}\\@{app.url.removeprefix('http://')}", f"view-source:{app.url}"]
        for url in (outside.url, (tmp_path / "own.txt").as_uri(), *disguised):
            assert (await player.navigate(url=url)).text.startswith("That address is blocked.")
    assert outside.connections == 0


async def test_a_site_that_goes_down_fails_the_episode(browser, app):
    async with browser(origins=[app.url]) as episode, episode(url="/other") as player:
        app.__exit__()
        with pytest.raises(ToolUnavailable, match="cannot be reached"):
            await player.navigate(url="/inner")


async def test_the_solver_solves_miniwob_from_what_it_is_shown(browser):
    async with browser(settle_s=0) as episode:
        for name in SOLVED.split():
            async with episode(miniwob=name, seed=5) as player:
                messages, result = [Message("user", player.first.text)], None
                while call := solve(messages):
                    result = await getattr(player, call.name)(**json.loads(call.arguments))
                    messages += [Message("assistant", "", (call,)), Message("tool", result.text)]
                assert result.done
                assert (await player.click(element=1)).done  # A click after the end erases nothing.
                assert await player.score() == 1


async def test_siblings_share_state_keys_and_nothing_else(browser):
    boxes = {"miniwob": "click-checkboxes", "seed": 3}
    async with (
        browser(settle_s=0, actions=["click"]) as episode,
        episode(**boxes) as one,
        episode(**boxes) as other,
        episode(**boxes | {"seed": 4}) as stranger,
    ):
        assert one.first == other.first
        assert one.first.state_key != stranger.first.state_key
        keys = [(await player.click(element=n)).state_key for player, n in [(one, 1), (other, 2), (one, 2), (other, 1)]]
        assert len({one.first.state_key, *keys[:3]}) == 4
        assert keys[2] == keys[3]
        assert (await one.click(element="Submit")).done
        assert (await one.score(), await stranger.score()) == (0, 0)


async def test_changes_only_shows_the_lines_that_changed_until_most_do(browser, app):
    settings = {"origins": [app.url], "changes_only": True, "actions": ["click", "navigate"]}
    async with browser(**settings) as episode, episode(url="/widgets") as player:
        assert (await player.click(element=7)).text == "Address: /widgets\nNow: [7] checkbox Styled (checked)"
        assert (await player.click(element="Twin")).text.endswith("\nNothing changed.")
        assert (await player.navigate(url="/other")).text == "Address: /other\nThe other page"


async def test_a_screenshot_is_clicked_in_its_own_pixels(browser):
    async with browser(observation="screenshot") as episode, episode(miniwob="click-color", seed=1) as player:
        picture = Image.open(io.BytesIO(player.first.images[0].data)).convert("RGB")
        assert picture.size == (160, 210)
        assert (await player.click_at(x=160, y=0)).is_error
        colour = player.first.text.split()[3]
        wanted = Image.new("RGB", (1, 1), colour).getpixel((0, 0))
        places = [(x, y) for y in range(55, 200) for x in range(150) if picture.getpixel((x, y)) == wanted]
        x, y = places[0]
        assert (await player.click_at(x=x + 5, y=y + 5)).done
        assert await player.score() == 1


async def test_a_crashed_page_ends_only_its_own_episode(chromium):
    service, task = BrowserService(BrowserSettings()), Task(id="t", data={"miniwob": "click-test"})
    async with service.serving(), service.open_episode(task, 0) as doomed, service.open_episode(task, 0) as sibling:
        await doomed.begin(), await sibling.begin()
        page = doomed.task_page.tabs.page
        async with page.expect_event("crash"):
            with pytest.raises(Exception, match=r"ERR_ABORTED|crash"):
                await page.goto("chrome://crash")
        assert await doomed.act("click", {"element": 1}) == ToolResult("The page crashed.", is_error=True, done=True)
        assert await doomed.score(None) == 0
        await sibling.act("click", {"element": 1})
        assert await sibling.score(None) == 1


async def test_nothing_is_left_behind_and_a_killed_chromium_loses_only_the_episodes_in_flight(chromium):
    found = await bench_browser.run(rounds=1, episodes=4, at_once=3)
    assert (found["solved"], found["contexts_left"], found["processes_left"]) == (4, 0, 0)
    assert found["lost_in_flight"] > 0 and found["lost_otherwise"] == found["scored_wrong"] == 0


async def test_the_browser_comes_back_when_playwrights_driver_dies(browser):
    earlier = psutil.Process().children(recursive=True)
    async with browser(settle_s=0) as episode:
        async with episode(miniwob="click-test") as player:
            ours = set(psutil.Process().children(recursive=True)).difference(earlier)
            next(process for process in ours if "run-driver" in process.cmdline()).kill()
            with pytest.raises(ToolUnavailable):
                await player.click(element=1)
        async with episode(miniwob="click-test") as player:
            assert (await player.click(element=1)).done
