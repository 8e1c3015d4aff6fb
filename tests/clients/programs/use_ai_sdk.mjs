// Runs one errand through generateText and streamText, and prints what each gave as JSON.
import { readFile } from "node:fs/promises";

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [toolKind, prompt, options] = process.argv.slice(2);

const read = (path) => readFile(path, "utf8");
const reader = {
  description: "Reads a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => read(path),
};
const namespace = { name: "files", description: "Tools for files." };
const TOOLS = {
  function: { read_file: tool(reader) },
  namespace: { read_file: tool({ ...reader, providerOptions: { openai: { namespace } } }) },
  custom: {
    open: openai.tools.customTool({
      format: { type: "grammar", syntax: "regex", definition: "^\\w+\\.txt$" },
      execute: read,
    }),
  },
  shell: {
    shell: openai.tools.shell({
      execute: async ({ action }) => {
        const stdout = await read(action.commands[0].replace("cat ", ""));
        return { output: [{ stdout, stderr: "", outcome: { type: "exit", exitCode: 0 } }] };
      },
    }),
  },
  apply_patch: {
    apply_patch: openai.tools.applyPatch({
      execute: async ({ operation }) => ({ status: "completed", output: await read(operation.path) }),
    }),
  },
};

const settings = {
  model: openai(process.env.MODEL),
  prompt,
  tools: { ...TOOLS[toolKind], web_search: openai.tools.webSearch() },
  stopWhen: stepCountIs(3),
  providerOptions: { openai: JSON.parse(options) },
};

function summary(steps) {
  return steps.map((step) => ({
    reasoning: step.reasoningText ?? "",
    text: step.text,
    results: step.toolResults.map((result) => result.toolName),
    sent: step.request.body.input.map((item) => item.type ?? item.role),
  }));
}

const whole = await generateText({ ...settings, include: { requestBody: true } });
const stream = streamText({ ...settings, include: { requestBody: true } });
for await (const part of stream.fullStream) {
  if (part.type === "error" || part.type === "tool-error") throw part.error;
}
console.log(JSON.stringify([summary(whole.steps), summary(await stream.steps)]));
