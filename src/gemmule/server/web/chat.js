// The conversation, and the controls around it.
import { Attachments } from "./attachments.js";
import { listModels, locate, streamChat, useKey } from "./client.js";
import { element } from "./dom.js";
import { markdown } from "./markdown.js";
import { overlay } from "./overlay.js";

const TASK = /^(detect|segment)\s+(\S.*)$/is;
const TASK_EXAMPLES = ["caption en", "ocr", "detect cat ; dog", "segment cat", "answer en what is this?"];

const byId = (id) => document.getElementById(id);
const [prompt, picker, scroller, messages] = ["prompt", "model", "scroller", "messages"].map(byId);

let models = [];
let history = []; // of {role, text, images}
let answering = null; // an AbortController

const model = () => models[picker.selectedIndex];
const takesImages = () => model()?.capabilities.includes("vision");
const detects = () => model()?.capabilities.includes("detection");
const takesTasks = () => model()?.capabilities.includes("chat") === false; // one task at a time, in place of a chat
const attachments = new Attachments(byId("attachments"), byId("files"), refusalOf, complain);

function refusalOf(file) {
  if (!takesImages()) return `${model()?.id ?? "This model"} takes text only.`;
  return file.type && !file.type.startsWith("image/") && `${file.name} is not an image.`;
}

function complain(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

function showModel() {
  byId("attach").hidden = !takesImages();
  byId("think-option").hidden = !model()?.capabilities.includes("thinking");
  byId("welcome").hidden = messages.childElementCount > 0;
  byId("welcome-title").textContent = model()?.id ?? "";
  byId("welcome-text").textContent = !model() ? ""
    : takesTasks() ? "Drop or paste an image, then give a task."
    : takesImages() ? "Ask anything, or drop or paste an image." : "Ask anything.";
  const example = (text) => element("button", { type: "button", onclick: () => (type(text), prompt.focus()) }, text);
  byId("examples").replaceChildren(...(takesTasks() ? TASK_EXAMPLES.map(example) : []));
}

function type(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function keepingPlace(change) {
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

class AnswerView {
  text = "";
  #body = element("div", { className: "answer" });
  #thought = element("p", { className: "plain" });
  #figures = element("span");
  #foot = element("div", { className: "figures" }, this.#figures);
  #isPlain = takesTasks();
  #frame = 0;
  node = element("article", { className: "assistant waiting", ariaBusy: "true" }, this.#body, this.#foot);

  add(text, figures) {
    this.text += text;
    this.#figures.textContent = figures;
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  think(text) {
    if (!this.#thought.isConnected) {
      this.#body.before(element("details", { className: "thought" }, element("summary", {}, "Thinking"), this.#thought));
    }
    keepingPlace(() => this.#thought.append(text));
  }

  show(text, figures, picture) {
    this.text = text;
    keepingPlace(() => {
      this.#figures.textContent = figures;
      this.#body.replaceChildren(picture ?? element("p", { className: "plain" }, text));
    });
  }

  finish(remark, error) {
    if (this.#frame) this.#draw();
    keepingPlace(() => {
      Object.assign(this.node, { className: "assistant", ariaBusy: "false" });
      this.#figures.textContent = [this.#figures.textContent, remark].filter(Boolean).join(" · ");
      if (error) this.#foot.before(element("p", { className: "error", role: "alert" }, error));
      if (this.text && navigator.clipboard) {
        this.#foot.append(element("button", { type: "button", onclick: () => navigator.clipboard.writeText(this.text) }, "Copy"));
      }
    });
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const nodes = this.#isPlain ? [element("p", { className: "plain" }, this.text)] : markdown(this.text);
    keepingPlace(() => {
      // Blocks that have not changed stay, and with them the reader's selection.
      const old = [...this.#body.children];
      nodes.forEach((node, index) => (old[index] ? old[index].isEqualNode(node) || old[index].replaceWith(node) : this.#body.append(node)));
      old.slice(nodes.length).forEach((node) => node.remove());
    });
  }
}

function numberIn(id) {
  return byId(id).value === "" ? null : Number(byId(id).value);
}

async function chat(turns, view, signal) {
  const system = byId("system").value.trim();
  const shown = takesTasks() ? turns.findLast((turn) => turn.images.length) : null; // it sees only the latest images
  const asMessage = (turn) => {
    const images = (shown && turn !== shown ? [] : turn.images).map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: turn.role, content: [...images, { type: "text", text: turn.text }] };
  };
  const request = {
    model: model().id,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns.map(asMessage)],
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    reasoning_effort: byId("think").checked ? "high" : null,
  };
  const onDropped = (count) => complain(`The chat has outgrown the context: the model no longer sees its first ${count} messages.`);
  let [tokens, first, last, reason] = [0, 0, 0, null];
  for await (const { choices: [choice], usage } of streamChat(request, signal, onDropped)) {
    const [text, thought] = [choice?.delta.content ?? "", choice?.delta.reasoning_content];
    if (thought) view.think(thought);
    if (text || thought) [tokens, first, last] = [tokens + 1, first || performance.now(), performance.now()];
    tokens = usage?.completion_tokens ?? tokens; // until then, a chunk counts as one
    reason = choice?.finish_reason ?? reason;
    const rate = last > first ? ` · ${(((tokens - 1) * 1000) / (last - first)).toFixed(1)} tokens/s` : "";
    if (tokens) view.add(text, `${tokens} token${tokens === 1 ? "" : "s"}${rate}`);
  }
  return reason;
}

async function find([, task, names], image, view, signal) {
  const labels = names.split(";").map((name) => name.trim()).filter(Boolean);
  const request = { model: model().id, image, labels, max_tokens: numberIn("max-tokens") };
  const start = performance.now();
  const found = await locate(task.toLowerCase(), request, signal);
  const figures = `Found ${found.detections.length} · ${((performance.now() - start) / 1000).toFixed(1)} s`;
  view.show(found.text, figures, found.detections.length ? await overlay(image, found) : null);
  return found.finish_reason;
}

async function send() {
  const question = { role: "user", text: prompt.value.trim(), images: attachments.urls };
  if (answering || !model() || !(question.text || question.images.length)) return;
  if (!byId("options").checkValidity()) return complain("Temperature must be 0 or more, and the longest answer 1 or more.");
  const [turns, view, { signal }] = [history, new AnswerView(), setAnswering(new AbortController())];
  const pictures = question.images.map((src) => element("img", { src, alt: "Your image" }));
  const asked = element("article", { className: "user" }, pictures, element("div", { className: "plain" }, question.text));
  messages.append(asked, view.node);
  turns.push(question);
  type("");
  attachments.set([]);
  complain("");
  showModel();
  scroller.scrollTop = scroller.scrollHeight;

  const image = turns.findLast((turn) => turn.images.length)?.images.at(-1);
  const task = detects() && image && TASK.exec(question.text);
  try {
    const reason = await (task ? find(task, image, view, signal) : chat(turns, view, signal));
    view.finish(reason === "length" ? "cut off at the length limit" : "");
  } catch (error) {
    if (error.status === 401) byId("login").hidden = false;
    if (!signal.aborted && !view.text) return takeBack(turns, [asked, view.node], error.message);
    view.finish(signal.aborted ? "stopped" : "", signal.aborted ? "" : error.message);
  } finally {
    setAnswering(null);
  }
  turns.push({ role: "assistant", text: view.text, images: [] });
}

/** A refused message would spoil every later one, so it returns to the box, to be corrected. */
function takeBack(turns, nodes, reason) {
  const question = turns.pop();
  nodes.forEach((node) => node.remove());
  type([question.text, prompt.value].filter(Boolean).join("\n"));
  attachments.set([...question.images, ...attachments.urls]);
  complain(reason);
  showModel();
}

function setAnswering(controller) {
  [byId("send").hidden, byId("stop").hidden] = [Boolean(controller), !controller];
  return (answering = controller);
}

async function connect() {
  try {
    models = await listModels();
    picker.replaceChildren(...models.map((each) => element("option", {}, each.id)));
    byId("login").hidden = true;
    complain(models.length ? "" : "This server has no models yet. Run `gemmule pull gemma3:1b`, and reload the page.");
    showModel();
  } catch (error) {
    const isFirstAsk = error.status === 401 && byId("login").hidden;
    byId("login").hidden = error.status !== 401;
    complain(isFirstAsk ? "" : error.message);
  }
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => (event.preventDefault(), action()));
}

onSubmit("composer", send);
onSubmit("options", () => prompt.focus());
onSubmit("login", () => (useKey(byId("key").value.trim()), connect()));
picker.addEventListener("change", showModel);
prompt.addEventListener("input", fitPrompt);
prompt.addEventListener("keydown", (event) => {
  // On a phone, Enter is the only way to a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
byId("stop").addEventListener("click", () => answering?.abort());
byId("attach").addEventListener("click", () => byId("files").click());
byId("show-options").addEventListener("click", ({ target }) => {
  byId("options").hidden = !byId("options").hidden;
  target.ariaExpanded = String(!byId("options").hidden);
});
byId("new").addEventListener("click", () => {
  answering?.abort();
  history = [];
  messages.replaceChildren();
  complain("");
  showModel();
  prompt.focus();
});
connect();
