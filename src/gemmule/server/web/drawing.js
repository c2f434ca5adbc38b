// Boxes and masks, painted over their picture.
const LONGEST_SIDE = 1400;
const SHORTEST_LONG_SIDE = 800; // so that labels are sharp on a small picture too
const LABEL_LENGTH = 48;

export function screenSize({ width, height }) {
  const side = Math.max(width, height);
  const scale = Math.min(Math.max(side, SHORTEST_LONG_SIDE), LONGEST_SIDE) / side;
  return { width: Math.max(1, Math.round(width * scale)), height: Math.max(1, Math.round(height * scale)) };
}

/** `found` has the size that the boxes are measured in. Each of its detections has a `colour`. */
export function paint(canvas, picture, found, { boxes, masks }) {
  const pen = canvas.getContext("2d");
  const [across, down] = [canvas.width / found.width, canvas.height / found.height];
  pen.imageSmoothingQuality = "high";
  pen.drawImage(picture, 0, 0, canvas.width, canvas.height);
  pen.globalAlpha = 0.45;
  for (const { mask, colour } of masks ? found.detections : []) if (mask) paintMask(pen, mask, across, down, colour);
  pen.globalAlpha = 1;
  const placed = (boxes ? found.detections : []).map((each) => ({ ...each, box: each.box.map((at, index) => at * (index % 2 ? down : across)) }));
  const side = Math.max(canvas.width, canvas.height);
  for (const detection of placed) paintBox(pen, detection, side / 260);
  for (const detection of placed) paintLabel(pen, detection, side / 260, Math.round(side / 36));
}

/** Runs go down the columns, and every second one is inside. As one path, overlapping columns are painted once. */
function paintMask(pen, { size: [height], counts }, across, down, colour) {
  pen.beginPath();
  let at = 0;
  counts.forEach((count, index) => {
    const end = at + count;
    while (index % 2 && at < end) {
      const [x, y] = [Math.floor(at / height), at % height];
      const length = Math.min(end - at, height - y);
      pen.rect(Math.floor(x * across), y * down, Math.ceil(across), length * down);
      at += length;
    }
    at = end;
  });
  pen.fillStyle = colour;
  pen.fill();
}

function paintBox(pen, { box: [x0, y0, x1, y1], colour }, line) {
  for (const [strokeStyle, lineWidth] of [["#fff", line + 2], [colour, line]]) {
    Object.assign(pen, { strokeStyle, lineWidth });
    pen.strokeRect(x0, y0, x1 - x0, y1 - y0);
  }
}

function paintLabel(pen, { box: [x0, y0], label, colour }, line, size) {
  if (!label) return;
  const text = label.length > LABEL_LENGTH ? `${label.slice(0, LABEL_LENGTH - 1)}…` : label;
  Object.assign(pen, { font: `600 ${size}px system-ui, sans-serif`, textBaseline: "middle", fillStyle: colour });
  const [width, height] = [pen.measureText(text).width + size * 0.7, size * 1.45];
  const [left, top] = [Math.max(0, Math.min(x0 - line / 2, pen.canvas.width - width)), y0 >= height ? y0 - height : y0];
  pen.fillRect(left, top, width, height);
  pen.fillStyle = "#fff";
  pen.fillText(text, left + size * 0.35, top + height / 2);
}
