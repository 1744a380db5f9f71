// The chosen model's log.

const LOG_LINES = 500;
let log = { model: null, after: 0 };

async function refreshLog() {
  const box = byId("log");
  const model = byId("log-model").value;
  if (model !== log.model) {
    log = { model, after: 0 };
    box.replaceChildren();
  }
  if (!model) return;
  const asked = log;
  const response = await request(`admin/v1/logs?${new URLSearchParams({ ...asked, lines: LOG_LINES })}`);
  const page = await response.json();
  if (!response.ok || log !== asked || !page.last) return;
  log = { model, after: page.last };
  growing(box, () => {
    box.append(...page.lines.map((line) => el("div", {}, el("span", { title: line.node }, line.replica), line.text)));
    while (box.children.length > LOG_LINES) box.firstChild.remove();
  });
}

// If this fails, so does the next poll, which says so.
byId("log-model").addEventListener("change", () => refreshLog().catch(() => {}));
