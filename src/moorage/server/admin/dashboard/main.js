// Signing in, and asking the server for its state every second. The token is kept for this tab only.

const POLL_MS = 1000;

function showVerdict(tone, text) {
  Object.assign(byId("verdict"), { className: `state ${tone}`, hidden: false });
  if (byId("verdict").textContent !== text) byId("verdict").textContent = text;
  document.title = `${text} · Moorage`;
}

function verdictOf({ verdict, models, replicas }) {
  const short = models.filter((model) => model.ready < model.wanted);
  if (verdict === "fails") return ["bad", "Failing"];
  if (short.length) return ["warn", replicas.some((replica) => replica.restarts || replica.state === "pending") ? "Degraded" : "Starting"];
  return verdict === "at-risk" ? ["warn", "At risk"] : ["good", "Healthy"];
}

function showOverview(overview) {
  for (const view of [showTotals, showFindings, showModels, showNodes, showReplicas, showEvents]) view(overview);
  showVerdict(...verdictOf(overview));
  const names = overview.models.map((model) => model.name);
  const embeds = (name) => overview.replicas.some((replica) => replica.model === name && replica.runner === "pooling");
  offer(byId("chat-model"), names.filter((name) => !embeds(name)));
  offer(byId("log-model"), names.filter((name) => !overview.url_models.includes(name)));
  showSignedIn(true);
}

function showSignedIn(isSignedIn) {
  byId("sign-in").hidden = isSignedIn;
  byId("sign-out").hidden = document.querySelector("main").hidden = !isSignedIn;
}

// Loading the page anew leaves nothing of what was shown.
function signOut(reason = "") {
  sessionStorage.clear();
  sessionStorage.setItem("refusal", reason);
  location.reload();
}

async function poll() {
  const main = document.querySelector("main");
  try {
    if (!document.hidden || main.hidden) {
      const response = await request("admin/v1/overview");
      if (response.status === 401 || response.status === 403) return signOut("The server refused that token.");
      if (!response.ok) throw new Error(`HTTP ${response.status}`);
      showOverview(await response.json());
      await refreshLog();
      main.classList.remove("stale");
    }
  } catch (error) {
    console.warn(error);
    showVerdict("bad", "No answer from the server");
    main.classList.add("stale");
    log = { model: null, after: 0 }; // A server that restarts numbers its lines from 1.
  }
  setTimeout(poll, POLL_MS);
}

function signIn(token) {
  if (!/^[!-~]+$/.test(token)) return signOut("The server refused that token.");
  sessionStorage.setItem("token", token);
  poll();
}

function start() {
  // A browser sends no fragment to the server. It is taken off the address, so that it is not shared with it.
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", location.pathname);
  byId("endpoint").textContent = new URL("v1", location).href;
  const token = linked ?? sessionStorage.getItem("token");
  if (token) return signIn(token);
  showSignedIn(false);
  byId("refusal").textContent = sessionStorage.getItem("refusal");
  sessionStorage.clear();
  byId("token").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  event.target.hidden = true;
  signIn(byId("token").value.trim());
  event.target.reset();
});
byId("sign-out").addEventListener("click", () => signOut());
addEventListener("hashchange", () => location.reload());
start();
