"""A small, slow single-page app with a login, and pages that hold what trips browser agents up."""

import json
import secrets
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

PASSWORD = "s3cret & p@ss/wörd"
DELAY_S = 0.3

LOGIN = """<form method=post action=/session><input name=user><input name=password type=password>
<button>Log in</button></form>"""
APP = """<div id=root></div><script>
const api = async (path, body) => {
  const response = await fetch(`/api/${path}`, body === undefined ? {} : { method: "POST", body });
  if (response.status === 401) { location = "/login"; throw new Error("logged out"); }
  return response.json();
};
const views = {
  "": async () => {
    const { user, notes } = await api("notes");
    return `<p>Notes of ${user}</p>${notes.map((note) => `<li>${note}</li>`).join("")}
      <input id=note placeholder=Note><button onclick="setTimeout(add, 200)">Add</button>
      <a href="#settings">Settings</a><a href=/logout>Log out</a>`;
  },
  "#settings": async () => {
    const { password } = await api("settings");
    return `<p>Your password is ${password}</p><input aria-label=Password value="${password}">`;
  },
};
const show = async () => (root.innerHTML = await views[location.hash]());
const add = async () => { await api("notes", note.value); await show(); };
onhashchange = show;
setTimeout(show, 200);
setInterval(() => fetch("/api/ping"), 2000);
</script>"""
PAGES = {
    "/login": LOGIN,
    "/inner": "<button onclick='this.innerText = `Inner pressed`'>Inner</button>",
    "/other": "<p>The other page</p>",
    "/table": """<table>
        <tr><th>First\tname</th> <th>Last name</th> <th>City</th></tr>
        <tr><td> Mary Ann </td><td>Lee</td><td>New <b>York</b></td></tr>
        <tr><td></td><td>Ann Lee</td><td>York</td></tr>
        <tr><td>Mary</td><td></td><td><button>Edit</button></td></tr>
        <tr><td><button>Add</button> </td><td><div>Kim</div></td><td>Leeds</td></tr>
        <tr onclick="0"><td>Open</td><td>row</td></tr>
        <tr><td></td><td></td></tr>
    </table>""",
    "/folders": """
        <button aria-expanded=false>Menu</button><button aria-expanded=true>Filters</button>
        <details><summary>Help</summary>Ask us.</details><div hidden=until-found style='height: 2em'>Unseen</div>
        <ul><li>
            <span onclick="letters.hidden = !letters.hidden">Letters</span><button>Delete</button>
            <ul id=letters hidden><li><span onclick="0">Draft</span></li></ul>
        </li><li><span onclick="0">Notes</span></li></ul>""",
    "/closed": """
        <p>An <span hidden=until-found>inline</span> word</p>
        <details><summary>Help</summary><div style="display: contents">Unseen</div></details>
        <ul><li>
            <span onclick="0">Letters</span> <span onclick="0">Delete</span>
            <ul hidden=until-found><li>Draft</li></ul>
        </li><li><span onclick="0">Notes</span><ul><span onclick="0">More</span></ul></li></ul>""",
    "/account": """
        <label><input type=checkbox>Gifts</label><a href=/logout>Log out</a><a href=/other>Other</a>
        <button onclick="fetch('/logout').then(() => (this.innerText = 'Goodbye'))">Leave quietly</button>
        <a href=/>Notes</a>""",
    "/odd": """
        <ul><li contenteditable>Milk</li></ul>
        <label>Size <select hidden><option>Small<option>Large</select></label>
        <input aria-label=Title><textarea aria-label=Notes></textarea><input aria-label=textarea>""",
    "/widgets": """
        <iframe src=/inner style="border: 20px solid; padding: 10px; margin-left: 90px"></iframe><div id=host></div>
        <button onclick="out.innerText = `Answer ${confirm('Sure?')}`">Ask</button><p id=out></p>
        <a href=/other target=_blank>Tab</a><a href=/other download>File</a>
        <label>Size <select><option>Small<option>Large<option disabled>Huge</select></label>
        <label><input type=checkbox hidden> Styled</label><button disabled>Off</button><p hidden>Hidden</p>
        <input aria-label=Word onkeydown="if (event.key === 'Enter') out.innerText = `Sent ${this.value}`">
        <div style="position: relative"><button>Under</button><div style="position: absolute; inset: 0"></div></div>
        <button>Twin</button><button>Twin</button><p style="margin-top: 900px">The end</p>
        <script>
          const root = host.attachShadow({ mode: "closed" });
          root.innerHTML = "<span>Shadow</span>";
          root.firstChild.addEventListener("click", (event) => (event.target.innerText = "Shadow pressed"));
        </script>""",
    "/leaky": """
        <a href=OUTSIDE/link>Link</a><a href=/redirect>Redirect</a><a href=OUTSIDE/tab target=_blank>Tab</a>
        <img src=OUTSIDE/image><img src=/redirect><iframe src=OUTSIDE/frame></iframe>
        <script>fetch("OUTSIDE/fetch"); new WebSocket("OUTSIDE/socket".replace("http", "ws"));</script>""",
}


class NotesApp(ThreadingHTTPServer):
    def __init__(self, outside=""):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.outside = f"http://127.0.0.1:{self.server_port}", outside
        self.sessions, self.notes = {}, defaultdict(list)
        self.logins, self.events, self.connections = [], [], 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        app, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        token = self.headers.get("Cookie", "").removeprefix("session=")
        user = app.sessions.get(token)
        if url.path in PAGES:
            self.reply(PAGES[url.path].replace("OUTSIDE", app.outside))
        elif url.path.startswith("/status/"):
            self.reply("<p>Sorry</p>", status=int(url.path.rpartition("/")[2]))
        elif url.path == "/redirect":
            self.reply(status=302, Location=f"{app.outside}/redirected")
        elif url.path == "/logout":
            app.sessions.pop(token, None)
            self.reply(status=302, Location="/login")
        elif url.path == "/session":
            self.log_in(parse_qs(body))
        elif url.path.startswith("/admin/"):
            _, _, event, account = url.path.split("/")
            app.events.append((event, account))
            self.reply(json.dumps(app.notes[account] if event == "check" else app.notes.pop(account, None)))
        elif url.path == "/api/ping":
            self.reply("{}")
        elif url.path.startswith("/api/"):
            time.sleep(DELAY_S)
            if user and self.command == "POST":
                app.notes[user].append(body)
            found = {"user": user, "notes": app.notes[user], "password": PASSWORD}
            self.reply(json.dumps(found), status=200 if user else 401)
        else:
            self.reply(APP)

    do_POST = do_GET

    def log_in(self, form):
        if form["password"] != [PASSWORD]:
            return self.reply(LOGIN)
        token, (user,) = secrets.token_hex(16), form["user"]
        self.server.sessions[token] = user
        self.server.logins.append(user)
        return self.reply(status=303, Location="/other", **{"Set-Cookie": f"session={token}"})

    def reply(self, text="", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "text/html; charset=utf-8", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(f"{'<!doctype html>' * ('<' in text[:12])}{text}".encode())

    def log_message(self, *_):
        pass
