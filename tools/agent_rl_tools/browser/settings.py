"""The `[tools.browser]` section of a recipe."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from agent_rl_proto.settings import Mark, Names, Settings
from agent_rl_tools.browser.origins import origin_of

Action = Literal["click", "click_at", "type", "write", "select", "press", "scroll", "back", "navigate", "finish"]

_ELEMENT_ACTIONS: list[Action] = ["click", "type", "select"]
_PIXEL_ACTIONS: list[Action] = ["click_at", "write"]
_COMMON_ACTIONS: list[Action] = ["press", "scroll", "back", "navigate", "finish"]


def _as_origins(urls: list[str]) -> list[str]:
    for url in urls:
        if origin_of(url) is None or urlsplit(url).path.strip("/") or "@" in url:
            raise ValueError("each must be a scheme, a host and maybe a port, such as https://shop.example:8443")
    return [str(origin_of(url)) for url in urls]


Origins = Annotated[Names, AfterValidator(_as_origins)]


class BrowserSettings(Settings):
    """The settings of the built-in browser."""

    executable: Annotated[str | None, Mark.NAME_OR_PATH, Mark.FREE] = None
    """The Chromium or Chrome program. By default, it is the first one on PATH, or else Playwright's own."""
    contexts: Annotated[PositiveInt, Mark.FREE] = 16
    """The maximum number of episodes in the browser at once. Further ones wait."""
    observation: Literal["elements", "screenshot", "both"] = "elements"
    """What the agent observes of a page: a text list of its elements, a screenshot, or both."""
    changes_only: bool = False
    """Whether the agent sees only the changed lines after an action that changed few of them. The whole history must
    then stay in the context."""
    actions: list[Action] | None = Field(None, min_length=1)
    """The actions that the agent can take. By default, all that suit the observation."""
    width: int = Field(1024, ge=64, le=8192)
    """The width of the window and of screenshots, in pixels. MiniWoB++ pages have their own size."""
    height: int = Field(768, ge=64, le=8192)
    """The height of the window and of screenshots, in pixels."""
    settle_s: float = Field(0.1, ge=0, le=60)
    """A page is shown once it has been idle for this many seconds, with no request, short timer or animation left."""
    max_settle_s: float = Field(5, gt=0, le=3600)
    """A page that is never idle is shown after this many seconds."""
    dialogs: Literal["accept", "dismiss"] = "accept"
    """How the browser answers `alert`, `confirm` and `prompt` dialogs. The agent is told what they said."""
    deterministic: bool = False
    """Whether the same calls on the same task always lead to the same pages. If so, the concurrent episodes of a
    MiniWoB++ task share a page for as long as they take the same actions."""
    miniwob_reward: Literal["success", "raw"] = "success"
    """The reward on MiniWoB++ pages. `success` gives 1 for a full solution and 0 otherwise. `raw` gives the page's own
    reward, from -1 to 1."""
    origins: Origins = []
    """The origins that your site's pages may load from. A task's `url` may be relative to the first."""
    site: Annotated[str | None, Mark.CODE] = Field(None, pattern=r"\.py$")
    """A `file.py` with any of the hooks `login`, `setup`, `check` and `teardown`."""
    accounts: Names = []
    """The names of the site's accounts. Each is leased to one episode at a time."""
    storage_state: Annotated[str | None, Mark.PATH, Mark.FREE] = None
    """A Playwright storage state that contexts start from. `{account}` in the path stands for the account."""
    login_origins: Origins = []
    """Further origins that the `login` hook may reach, such as a single sign-on service."""
    login_url: str | None = Field(None, min_length=1)
    """The prefix of the login page's URL. Landing there, like any 401 response, means that the login has expired."""
    secrets: Names = []
    """Environment variables whose values are masked in everything that leaves the browser."""

    @property
    def enabled_actions(self) -> list[Action]:
        suited = {"elements": _ELEMENT_ACTIONS, "screenshot": _PIXEL_ACTIONS, "both": _ELEMENT_ACTIONS + _PIXEL_ACTIONS}
        return list(dict.fromkeys(self.actions or suited[self.observation] + _COMMON_ACTIONS))

    @property
    def slots(self) -> int:
        return min(self.contexts, len(self.accounts) or self.contexts)

    @property
    def deadline_s(self) -> float:
        """A request deadline that is long enough for an action during which the login is renewed."""
        return 30 + 6 * self.max_settle_s

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.accounts)) < len(self.accounts):
            raise ValueError("tools.browser.accounts names an account twice, so two episodes would share it")
        if self.storage_state and len(self.accounts) > 1 and "{account}" not in self.storage_state:
            raise ValueError("tools.browser.storage_state needs {account} in its path, or all accounts share one login")
        return self
