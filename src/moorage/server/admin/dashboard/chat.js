// A small chat box.

let conversation = [];
let answering = null;

function say(kind, text, tag = "p") {
  const box = byId("chat");
  const bubble = box.appendChild(el(tag, { class: kind }, text));
  box.scrollTop = box.scrollHeight;
  return bubble;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (/^data: ?\{/.test(line)) yield JSON.parse(line.slice("data:".length));
  }
}

async function streamAnswer(messages, bubble, signal) {
  const body = JSON.stringify({ model: byId("chat-model").value, messages, stream: true, stream_options: { include_usage: true } });
  const started = performance.now();
  const elapsed = () => duration((performance.now() - started) / 1000);
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) throw new Error((await response.json()).error?.message ?? `HTTP ${response.status}`);
  let first, tokens;
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const text = chunk.choices?.[0]?.delta?.content;
    if (text) growing(byId("chat"), () => bubble.append(text));
    first ??= elapsed();
    tokens = chunk.usage?.completion_tokens ?? tokens;
  }
  say("", `${count(tokens)} tokens in ${elapsed()}, the first after ${first}`, "small");
}

async function send(event) {
  event.preventDefault();
  const input = byId("chat-input");
  if (answering) return event.submitter === document.activeElement && answering.abort();
  if (!input.value.trim()) return;
  const own = conversation;
  const question = { role: "user", content: input.value };
  input.value = "";
  say("user", question.content);
  const bubble = say("assistant", "");
  answering = new AbortController();
  byId("chat-send").textContent = "Stop";
  try {
    await streamAnswer([...own, question], bubble, answering.signal);
  } catch (error) {
    if (!answering.signal.aborted) say("bad", error.message);
  }
  if (bubble.textContent) own.push(question, { role: "assistant", content: bubble.textContent });
  else bubble.remove();
  answering = null;
  byId("chat-send").textContent = "Send";
}

function clearChat() {
  answering?.abort();
  conversation = [];
  byId("chat").replaceChildren();
}

byId("chat-form").addEventListener("submit", send);
byId("chat-clear").addEventListener("click", clearChat);
byId("chat-model").addEventListener("change", clearChat);
