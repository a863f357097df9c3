"""What a person does in Prefect's UI."""

import re

import httpx
from playwright.sync_api import expect

from tests.support.processes import eventually

# Seconds. It only ends a hang.
PATIENCE = 300


class UI:
    def __init__(self, page, site):
        self.page = page
        self.site = site
        # Only the front page leads to the default UI; a longer address may be an older UI's.
        front = httpx.get(site, headers={"Accept": "text/html"}, follow_redirects=True, timeout=PATIENCE)
        self.front = str(front.url).rstrip("/")

    def ask(self, path):
        """The server's answer. It says 503 when it is busy."""

        def answer():
            response = httpx.get(f"{self.site}/api/{path}", timeout=PATIENCE)
            return response.status_code != 503 and response.raise_for_status()

        return eventually(answer, PATIENCE).json()

    def visit(self, path):
        self.page.goto(f"{self.front}/{path}")

    def click(self, role, name):
        self.page.get_by_role(role, name=name, exact=True).click()

    def pick_kind_of_compute(self, kind):
        """The overflow's picker, further down, has the same tabs."""
        self.page.get_by_role("tab", name=kind, exact=True).first.click()

    def field(self, title):
        """The first field with this title: its label, description and inputs."""
        label = self.page.locator("label", has_text=re.compile(rf"^{re.escape(title)}( \(Optional\))?$"))
        return label.first.locator("xpath=ancestor::div[fieldset][1]")

    def type(self, title, text):
        """Again if need be: a list that has just closed may take the focus back."""
        box = self.field(title).locator("textarea, input, [contenteditable=true]")

        def typed():
            box.click()
            self.page.keyboard.press("ControlOrMeta+a")
            self.page.keyboard.insert_text(text)
            return box.evaluate("(box, text) => (box.value ?? text) === text", text)

        eventually(typed, PATIENCE)

    def choose(self, title, option):
        self.field(title).get_by_label(re.compile("^Select ")).click()
        self.click("option", option)
        expect(self.page.get_by_role("option", name=option, exact=True)).to_be_hidden()

    def create_block(self, slug, name, fields):
        self.visit(f"blocks/catalog/{slug}/create")
        self.page.get_by_role("textbox", name="Name", exact=True).fill(name)
        for title, text in fields.items():
            self.type(title, text)
        self.save_block()

    def edit_block(self):
        """From the block's page, with no page load."""
        self.from_run_menu("Edit")
        expect(self.page.get_by_label("Block Name")).to_be_visible()

    def save_block(self):
        self.click("button", "Save")
        self.page.wait_for_url("**/blocks/block/*")
        # The address changes first, and until the page follows, the form's menus pass for the block's.
        expect(self.page.get_by_role("button", name="Save", exact=True)).to_be_hidden()

    def shown(self, title):
        """The text in a field's boxes."""
        boxes = self.field(title).locator("textarea, input, [contenteditable=true]")
        return " ".join(boxes.evaluate_all("boxes => boxes.map(box => box.value ?? box.innerText)"))

    def open_run_form(self, flow):
        self.visit(f"deployments/deployment/{self.ask(f'deployments/name/{flow}/manual-served')['id']}/run")

    def send_run_form(self):
        with self.page.expect_response("**/create_flow_run") as sent:
            self.click("button", "Submit")
        return sent.value

    def start_run(self):
        response = self.send_run_form()
        assert response.ok, response.text()
        return response.json()["id"]

    def wait_for_end(self, run_id, run_count=1):
        def ended():
            run = self.ask(f"flow_runs/{run_id}")
            over = run["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            # A run whose parameters are refused fails before it is counted.
            if over and run["run_count"] in (0, run_count):
                return run
            return self.page.wait_for_timeout(500)

        return eventually(ended, PATIENCE)

    def open_run(self, run_id):
        self.visit(f"runs/flow-run/{run_id}")

    def from_run_menu(self, item):
        self.page.get_by_role("button", name="Open menu").first.click()
        self.click("menuitem", item)

    def confirm(self, button):
        dialog = self.page.get_by_role("alertdialog").or_(self.page.get_by_role("dialog"))
        dialog.get_by_role("button", name=button).click()
        expect(dialog).to_be_hidden()


def has_loaded(image):
    """Waits for the picture, and is false for a broken one."""
    return image.evaluate("image => image.decode().then(() => image.naturalWidth > 0, () => false)")
