// Drives Chromium for the tests. Each line of input is an expression about `page`, and gets a line of JSON.
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });
page.on("pageerror", (error) => console.log(JSON.stringify({ error: `the page threw ${error}` })));
const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  try {
    console.log(JSON.stringify({ value: await new AsyncFunction("page", `return ${line}`)(page) }));
  } catch (error) {
    console.log(JSON.stringify({ error: `${error}\n${await page.innerText("body")}` }));
  }
}
await browser.close();
