// Boxes and masks, drawn over their image.
import { element } from "./dom.js";

const COLOURS = ["#e6194b", "#0a7cff", "#12a150", "#f57c00", "#8e44e8", "#008c99", "#d6249f", "#8d6e2f"];
const LONGEST_SIDE = 1400;
const SHORTEST_LONG_SIDE = 640; // so that labels are sharp on a small image too

/** `found` is the answer of /v1/detect or /v1/segment. */
export async function overlay(imageUrl, found) {
  const side = Math.max(found.width, found.height);
  const scale = Math.min(Math.max(side, SHORTEST_LONG_SIDE), LONGEST_SIDE) / side;
  const [width, height] = [found.width, found.height].map((size) => Math.max(1, Math.round(size * scale)));
  const labels = [...new Set(found.detections.map((each) => each.label))];
  const canvas = element("canvas", { width, height, role: "img", ariaLabel: `Found: ${labels.join(", ")}` });
  const pen = canvas.getContext("2d");
  const colourOf = (label) => COLOURS[labels.indexOf(label) % COLOURS.length];

  pen.fillStyle = "#fff";
  pen.fillRect(0, 0, width, height);
  const image = element("img", { src: imageUrl });
  // The server reads some formats that a browser cannot; their boxes then stand on white.
  await image.decode().then(() => pen.drawImage(image, 0, 0, width, height), () => {});

  pen.globalAlpha = 0.45;
  for (const { label, mask } of found.detections) {
    if (mask) drawMask(pen, mask, scale, colourOf(label));
  }
  pen.globalAlpha = 1;
  for (const { label, box } of found.detections) {
    drawBox(pen, box.map((value) => value * scale), label, colourOf(label), side * scale);
  }
  return canvas;
}

/** Runs go down the columns, and every second one is inside. As one path, overlapping columns are painted once. */
function drawMask(pen, { size: [height], counts }, scale, colour) {
  pen.beginPath();
  let at = 0;
  counts.forEach((count, index) => {
    const end = at + count;
    while (index % 2 && at < end) {
      const [x, y] = [Math.floor(at / height), at % height];
      const length = Math.min(end - at, height - y);
      pen.rect(Math.floor(x * scale), y * scale, Math.ceil(scale), length * scale);
      at += length;
    }
    at = end;
  });
  pen.fillStyle = colour;
  pen.fill();
}

function drawBox(pen, [x0, y0, x1, y1], label, colour, side) {
  const [line, size] = [side / 260, Math.round(side / 36)];
  for (const [style, thickness] of [["#fff", line + 2], [colour, line]]) {
    Object.assign(pen, { strokeStyle: style, lineWidth: thickness });
    pen.strokeRect(x0, y0, x1 - x0, y1 - y0);
  }
  const text = label.length > 48 ? `${label.slice(0, 47)}…` : label;
  if (!text) return;
  Object.assign(pen, { font: `600 ${size}px system-ui, sans-serif`, textBaseline: "middle", fillStyle: colour });
  const [width, height] = [pen.measureText(text).width + size * 0.7, size * 1.45];
  const [left, top] = [Math.max(0, Math.min(x0 - line / 2, pen.canvas.width - width)), y0 >= height ? y0 - height : y0];
  pen.fillRect(left, top, width, height);
  pen.fillStyle = "#fff";
  pen.fillText(text, left + size * 0.35, top + height / 2);
}
