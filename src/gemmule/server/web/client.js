// The page's calls to the server.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function useKey(key) {
  sessionStorage.setItem("key", key);
}

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal });
  } catch (error) {
    throw signal?.aborted ? error : new Refusal("The server cannot be reached. Is it still running?");
  }
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new Refusal(answer?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function listModels() {
  const { data } = await (await call("v1/models")).json();
  const writers = data.filter((each) => !each.capabilities.includes("embedding"));
  return writers.length ? writers : data; // an embedder explains itself when it is asked
}

export async function locate(task, request, signal) {
  return (await call(`v1/${task}`, request, signal)).json();
}

/** Yields the chunks of a chat completion. `onDropped` hears how many old messages no longer fit the context. */
export async function* streamChat(request, signal, onDropped) {
  const body = { ...request, truncation: "auto", stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const dropped = Number(response.headers.get("X-Gemmule-Dropped-Messages"));
  if (dropped) onDropped(dropped);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal("The connection ended before the answer did.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
}
