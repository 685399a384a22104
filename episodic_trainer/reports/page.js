// Shows the values under the pointer, and picks out the setting under it. The page reads without this.
'use strict';

function element(name, className, ...content) {
  const node = document.createElement(name);
  node.className = className;
  node.append(...content); // Strings become text nodes.
  return node;
}

function number(value) {
  const size = Math.abs(value);
  if (size >= 1000 && size < 1e12) return Math.round(value).toLocaleString('en-US');
  const rounded = Number(value.toPrecision(4));
  return size && (size < 1e-4 || size >= 1e12) ? rounded.toExponential().replace('+', '') : String(rounded);
}

function nearest(epochs, epoch) {
  return epochs.reduce((best, each, i) => (Math.abs(each - epoch) < Math.abs(epochs[best] - epoch) ? i : best), 0);
}

function share([low, high], value, log) {
  return log ? Math.log(value / low) / Math.log(high / low) : (value - low) / (high - low);
}

function readout(chart, epoch) {
  const left = (at) => `${100 * share(chart.x, at)}%`;
  const rule = element('i', 'rule');
  rule.style.left = left(epoch);
  const tip = element('div', 'tip', element('strong', '', `${chart.unit} ${epoch.toLocaleString('en-US')}`));
  const marks = [rule];
  for (const series of chart.series) {
    if (epoch < series.epoch[0] || epoch > series.epoch.at(-1)) continue;
    const i = nearest(series.epoch, epoch);
    const details = [];
    if (series.low && series.low[i] !== series.high[i]) details.push(`${number(series.low[i])} to ${number(series.high[i])}`);
    if (series.seeds) details.push(`${series.seeds[i]} seed${series.seeds[i] === 1 ? '' : 's'}`);
    if (series.epoch[i] !== epoch) details.push(`epoch ${series.epoch[i].toLocaleString('en-US')}`);
    const label = element('span', '', element('i', `swatch c${series.colour}`), series.label);
    tip.append(label, element('b', '', number(series.value[i])), element('small', '', details.join(', ')));
    const mark = element('i', `mark c${series.colour}`);
    mark.style.left = left(series.epoch[i]);
    mark.style.bottom = `${100 * share(chart.y, series.value[i], chart.log)}%`;
    marks.push(mark);
  }
  return [tip, marks];
}

// Beside the rule and away from the curves if there is room, and otherwise under the plot.
function place(tip, [rule, ...marks], plot) {
  const box = plot.getBoundingClientRect();
  const at = rule.getBoundingClientRect().left;
  const width = tip.offsetWidth;
  const room = document.documentElement.clientWidth - 8;
  const sides = at < box.left + box.width / 2 ? [at + 12, at - 12 - width] : [at - 12 - width, at + 12];
  const side = sides.find((left) => left >= 8 && left + width <= room);
  tip.style.left = `${(side ?? Math.max(8, Math.min(at - width / 2, room - width))) - box.left}px`;
  const areHigh = marks.reduce((sum, mark) => sum + parseFloat(mark.style.bottom) - 50, 0) > 0;
  if (side === undefined) tip.style.top = 'calc(100% + 24px)';
  else tip.style[areHigh ? 'bottom' : 'top'] = '4px';
}

for (const plot of document.querySelectorAll('.plot')) {
  const layer = plot.appendChild(element('div', 'hover'));
  let chart, epochs, current;
  const show = (choose) => {
    chart ??= JSON.parse(plot.dataset.chart);
    epochs ??= [...new Set(chart.series.flatMap((series) => series.epoch))].sort((a, b) => a - b);
    if (!epochs.length) return;
    current = Math.max(0, Math.min(choose(), epochs.length - 1));
    const [tip, marks] = readout(chart, epochs[current]);
    layer.replaceChildren(...marks, tip);
    place(tip, marks, plot);
  };
  const follow = (event) => {
    const box = plot.getBoundingClientRect();
    show(() => nearest(epochs, chart.x[0] + ((event.clientX - box.left) / box.width) * (chart.x[1] - chart.x[0])));
  };
  plot.addEventListener('pointermove', follow);
  plot.addEventListener('pointerdown', follow);
  plot.addEventListener('keydown', (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) show(() => (current === undefined ? epochs.length - 1 : current + step));
  });
  // A finger's values stay until it touches something else.
  plot.addEventListener('pointerleave', (event) => event.pointerType === 'touch' || layer.replaceChildren());
  plot.addEventListener('blur', () => layer.replaceChildren());
}

for (const setting of document.querySelectorAll('[data-setting]')) {
  const pick = (key) => {
    for (const shape of document.querySelectorAll('[data-key]')) {
      shape.classList.toggle('picked', shape.dataset.key === key);
      shape.classList.toggle('faded', key !== undefined && shape.dataset.key !== key);
    }
  };
  setting.addEventListener('pointerenter', () => pick(setting.dataset.setting));
  setting.addEventListener('pointerleave', () => pick());
}
