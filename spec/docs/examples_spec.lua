-- Runs the manual's code blocks, in order, in a folder for each page. docs/testing.md has the marks.
local chat_model = require "spec.support.chat_model"
local command = require "spec.support.command"
local files = require "zlua.io.files"
local harness = require "spec.memory.harness"
local manual = require "spec.docs.manual"
local scratch = require "spec.support.scratch"
local setups = require "spec.docs.setups"
local z = require "zlua"

-- A tiny chat model with random weights.
local function make_model()
  local fixtures = command.root .. "/spec/fixtures/"
  local tokenizer = fixtures .. "tokenizers/smollm2"
  local config = files.read_json(fixtures .. "llama/config.json")
  config.vocab_size = z.data.Tokenizer(tokenizer):size()
  local folder = scratch.folder()
  local source = chat_model(config, tokenizer)
  z.models.export(z.models.load(source, { weights = false }), folder)
  return folder
end

-- The `zlua` of shell blocks makes each job tiny. The last of a repeated flag counts. A sanitizer's
-- own memory would break any budget.
local shrinking_zlua = ([[
zlua() {
  case " $* " in
    *" train.lua "* | *" dpo.lua "* | *" grpo.lua "*) set -- "$@" --steps 3 --seq 16 %s ;;
    *" generate.lua "*) set -- "$@" --tokens 4 ;;
  esac
  %s "$@"
}
]]):format(harness.sanitized and "--memory 8GiB" or "", command.quote(command.executable))

local function shell(code, options)
  local result = command.run({ "sh", "-ec", shrinking_zlua .. code }, options)
  assert.equal(0, result.status, result.stdout .. result.stderr)
  return result
end

local runners = {}

function runners.lua(block, folder)
  assert(loadstring(block.code, "=the example"))
  if block.marks.fragment or block.marks.file then return end
  local setup = block.marks.setup and assert(setups[block.marks.setup], "no such setup") or ""
  local prelude = 'local z = require "zlua" local nn = z.nn\n' .. setup
  local result = command.lua(prelude .. block.code, { cwd = folder, ranks = block.marks.ranks })
  assert.same({ 0, "" }, { result.status, result.stderr })
end

function runners.sh(block, folder) shell(block.code, { cwd = folder }) end

-- "$ " starts the command, and "> " a line of its input. It must print the other lines, in order.
function runners.console(block, folder)
  local line, rest = block.code:match("^%$ ([^\n]+)\n(.*)")
  local input, shown = {}, {}
  for text in rest:gmatch("[^\n]*\n") do
    local typed = text:match("^> (.*)")
    table.insert(typed and input or shown, typed or text)
  end
  local result = shell(line, { cwd = folder, stdin = table.concat(input) })
  assert.equal("", result.stderr)
  local at = 0
  for _, text in ipairs(shown) do
    at = select(2, result.stdout:find(text, at + 1, true))
    assert(at, ("it did not print %sin\n%s"):format(text, result.stdout))
  end
end

local guides = {}
for _, name in ipairs { "fine-tuning", "large-models", "preferences", "extending", "clusters" } do
  guides["docs/" .. name .. ".md"] = true
end

-- The other pages' commands may need a GPU or a large model; flags_spec.lua reads them.
local function runs(page, block)
  if block.language == "sh" then return guides[page.path] and not block.marks.fragment end
  return runners[block.language]
end

local known_marks = { file = true, fragment = true, ranks = true, setup = true }
local model = make_model()

-- A folder takes precedence over the Hub's model of that name.
local function new_folder()
  local folder = scratch.folder { ["chats.jsonl"] = '{"text": "Hello, world"}\n' }
  local links = "mkdir HuggingFaceTB && ln -s %s my-model && ln -s %s %s"
  local path = command.quote(model)
  shell(links:format(path, path, "HuggingFaceTB/SmolLM2-135M-Instruct"), { cwd = folder })
  return folder
end

for _, page in ipairs(manual.pages) do
  local folder
  for _, block in ipairs(page.blocks) do
    if runs(page, block) or next(block.marks) then
      it(("the example at %s:%d works"):format(page.path, block.line), function()
        for mark in pairs(block.marks) do
          assert(known_marks[mark], "unknown mark " .. mark)
        end
        folder = folder or new_folder()
        if block.marks.file then scratch.write(folder .. "/" .. block.marks.file, block.code) end
        if runs(page, block) then runners[block.language](block, folder) end
      end)
    end
  end
end
