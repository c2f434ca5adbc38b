// Writing and sending a message.
import { answer } from "./answering.js";
import { button, byId, fitToText, focusPrompt, keepingFocus, meansSend, onSubmit, setChildren } from "./dom.js";
import { on } from "./events.js";
import { current, setUp } from "./library.js";
import { chooseModel } from "./model_picker.js";
import { can, modelOf, server, takesTasks } from "./models.js";
import { dismiss } from "./notices.js";
import { editLastQuestion } from "./transcript.js";
import { filesRead } from "./tray.js";
import { number } from "./words.js";

const [form, prompt, think, tasks] = ["composer", "prompt", "think", "tasks"].map(byId);

const task = (name, text) => button(name, () => (type(text), prompt.focus()), "chip");
const PICTURE_TASKS = [task("Caption", "caption en"), task("Read the text", "ocr"), task("Ask…", "answer en ")];
const LOCATING_TASKS = [task("Detect…", "detect "), task("Segment…", "segment ")];
const SOUND_TASKS = [task("Transcribe", "transcribe")];

function type(text) {
  current.draft.set({ text });
  show();
}

function show() {
  const { draft, record, answering } = current;
  const model = modelOf(current);
  if (prompt.value !== draft.text) {
    prompt.value = draft.text;
    fitToText(prompt);
  }
  prompt.placeholder = can(model, "detection") ? "A task, such as: detect cat ; dog" : "Message";
  // Stop has a place of its own, so that a second click on Send cannot land on it.
  keepingFocus(form, () => (byId("stop").hidden = !answering));
  byId("send").ariaDisabled = String(Boolean(answering));
  think.hidden = !can(model, "thinking");
  think.ariaPressed = String(Boolean(record.options.think));

  const latest = current.path().findLast((message) => message.used && message.model === model?.id);
  byId("context").textContent = latest ? `Context: ${number(latest.used)} of ${number(model.context_length)}` : "";
  const hasSound = can(model, "audio") && draft.files.some((file) => file.kind === "audio");
  setChildren(tasks, [takesTasks(model) && PICTURE_TASKS, can(model, "detection") && LOCATING_TASKS, hasSound && SOUND_TASKS].flat());
}

async function send() {
  const chat = current;
  await filesRead;
  if (chat !== current || chat.answering || !(chat.draft.text.trim() || chat.draft.files.length)) return;
  if (chat.isBlank) {
    const model = modelOf(chat)?.id ?? (!server && chat.record.model);
    if (!model) return chooseModel();
    chat.set({ model });
  }
  dismiss("files");
  dismiss("chat");
  const parent = chat.path().findLast((message) => message.role === "assistant")?.id ?? null;
  const taken = chat.draft.take();
  answer(chat, chat.ask(parent, { ...taken, text: taken.text.trimEnd() }));
  focusPrompt();
}

onSubmit(form, send);
on(["opened", "changed", "models"], show);
addEventListener("resize", () => fitToText(prompt));
prompt.addEventListener("input", () => {
  current.draft.set({ text: prompt.value });
  fitToText(prompt);
});
prompt.addEventListener("keydown", (event) => {
  const edits = event.key === "ArrowUp" && current.draft.isEmpty && !event.isComposing;
  if (!edits && !meansSend(event)) return;
  event.preventDefault();
  if (edits) editLastQuestion();
  else send();
});
think.addEventListener("click", () => setUp({ options: { ...current.record.options, think: !current.record.options.think } }));
byId("stop").addEventListener("click", () => current.stop());
