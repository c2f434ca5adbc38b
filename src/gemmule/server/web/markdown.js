// The Markdown that chat models write, built as DOM nodes. No HTML is ever parsed, so there is nothing to sanitise.
// An unclosed fence runs to the end of the text, which suits an answer that is still arriving.
import { element } from "./dom.js";

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>.{1,2000}?)\k<ticks>/,
    /!?\[(?<label>[^\]]{1,500})\]\((?<address>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<bare>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)'"*])/,
    /\*\*\*(?<both>[^\s*].{0,2000}?)\*\*\*/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,2000}?)~~/,
    /\*(?<em>[^\s*](?:[^*]{0,2000}[^\s*])?)\*/,
    /(?<!\w)_(?<underscored>[^\s_](?:[^_]{0,2000}[^\s_])?)_(?!\w)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function markdown(text) {
  return blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", { className: "plain" }, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((form) => form.test(line)) || startsTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !(each.trim().startsWith(match[1]) && /^\s*[`~]+\s*$/.test(each)));
      at++;
      nodes.push(element("pre", {}, element("code", {}, code.join("\n"))));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${match[1].length}`, {}, inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      const [marker, indent, numbered] = [match[0], match[1].length, /\d/.test(match[2])];
      const tag = numbered ? "OL" : "UL";
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, numbered ? { start: parseInt(match[2]) } : {}));
      at++;
      const rest = takeWhile((each) => !each.trim() || each.search(/\S/) > indent);
      const inner = rest.map((each) => each.slice(Math.min(marker.length, Math.max(0, each.search(/\S/)))));
      nodes.at(-1).append(element("li", {}, blocks([line.slice(marker.length), ...inner], depth + 1)));
    } else if (startsTable()) {
      at += 2;
      nodes.push(element("table", {}, row(line, "th"), takeWhile((each) => each.includes("|")).map((each) => row(each, "td"))));
    } else {
      const paragraph = takeWhile((each) => each.trim() && !startsBlock(each));
      nodes.push(element("p", {}, paragraph.flatMap((each, index) => [...(index ? [element("br")] : []), ...inline(each)])));
    }
  }
  return nodes;
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function inline(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth > MAX_DEPTH ? [] : text.matchAll(INLINE)) {
    nodes.push(text.slice(done, match.index), span(match, depth + 1));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span(match, depth) {
  const { escaped, code, label, address, bare, both, strong, del, em, underscored } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (bare || address) {
    // An image is a link too: loading it would tell its host what the model wrote.
    const href = bare ?? address;
    return /^(https?:\/\/|mailto:)/i.test(href)
      ? element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label ?? bare)
      : match[0];
  }
  if (both) return element("strong", {}, element("em", {}, inline(both, depth)));
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em ?? underscored, depth));
}
