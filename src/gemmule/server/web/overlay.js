// What was found in a picture: the drawing, a switch for each label, and its downloads.
import { view } from "./dialogs.js";
import { button, element } from "./dom.js";
import { paint, screenSize } from "./drawing.js";
import { download } from "./handing_over.js";
import { icon } from "./icons.js";

const COLOURS = ["#e6194b", "#0a7cff", "#12a150", "#f57c00", "#8e44e8", "#008c99", "#d6249f", "#8d6e2f"];

/** Boxes that a chat model wrote as JSON in Google's convention: `box_2d` is y0, x0, y1, x1, in thousandths. */
export function boxesIn(text, { width, height }) {
  const detections = (text.match(/\{[^{}]*\}/g) ?? []).flatMap((object) => {
    try {
      const { box_2d: box, label = "" } = JSON.parse(object);
      if (box.length !== 4 || !box.every((at) => Number.isFinite(at) && at >= 0 && at <= 1000)) return [];
      const [y0, x0, y1, x1] = box.map((at, index) => (at * (index % 2 ? width : height)) / 1000);
      return { label: String(label), box: [x0, y0, x1, y1], mask: null };
    } catch {
      return [];
    }
  });
  return detections.length ? { width, height, detections } : null;
}

/** `file` is the picture's attachment. */
export function overlay(file, { width, height, detections }) {
  const byLabel = Map.groupBy(detections, (each) => each.label);
  const labels = [...byLabel.keys()];
  const colourOf = (label) => COLOURS[labels.indexOf(label) % COLOURS.length];
  const shown = { labels: new Set(labels), layers: new Set(["boxes", "masks"]) };

  async function drawnOn(canvas) {
    const picture = await createImageBitmap(file.preview);
    const chosen = detections.filter((each) => shown.labels.has(each.label)).map((each) => ({ ...each, colour: colourOf(each.label) }));
    paint(canvas, picture, { width, height, detections: chosen }, { boxes: shown.layers.has("boxes"), masks: shown.layers.has("masks") });
    picture.close();
    return canvas;
  }

  const newCanvas = (size) => element("canvas", { ...size, role: "img", ariaLabel: `Found: ${labels.join(", ")}` });
  const canvas = newCanvas(screenSize({ width, height }));
  const large = () => drawnOn(newCanvas(file.width > canvas.width ? { width: file.width, height: file.height } : screenSize(file)));
  let drawing = 0;
  async function redraw() {
    canvas.ariaBusy = String(Boolean(++drawing));
    await drawnOn(canvas);
    canvas.ariaBusy = String(Boolean(--drawing));
  }
  redraw();

  function toggle(set, name, ...content) {
    const flip = () => {
      if (!set.delete(name)) set.add(name);
      control.ariaPressed = String(set.has(name));
      redraw();
    };
    const control = Object.assign(button(content, flip, "chip"), { ariaPressed: "true" });
    return control;
  }

  function labelToggle([label, found]) {
    const swatch = element("span", { className: "swatch" });
    swatch.style.color = colourOf(label);
    return toggle(shown.labels, label, swatch, label || "unnamed", found.length > 1 && ` × ${found.length}`);
  }

  const stem = `${file.name.replace(/\.\w+$/, "")}-found`;
  const savePicture = async () => (await large()).toBlob((blob) => download(`${stem}.png`, blob));
  const saveJson = () => download(`${stem}.json`, new Blob([JSON.stringify({ width, height, detections })]));
  return element(
    "figure",
    { className: "overlay" },
    button(canvas, async () => view(file.name, await large()), "picture"),
    element(
      "figcaption",
      { className: "row wrap" },
      [...byLabel].map(labelToggle),
      detections.some((each) => each.mask) && [toggle(shown.layers, "boxes", "Boxes"), toggle(shown.layers, "masks", "Masks")],
      Object.assign(button([icon("download"), "PNG"], savePicture, "chip quiet"), { ariaLabel: "Download as PNG" }),
      Object.assign(button([icon("download"), "JSON"], saveJson, "chip quiet"), { ariaLabel: "Download as JSON" }),
    ),
  );
}
