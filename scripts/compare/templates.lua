-- Checks zlua against the cases that templates.py has left in a folder.
local z = require "zlua"

local null = z.json.null

local function or_nil(value) return value ~= null and value or nil end

-- transformers gives reasoning both of its names before it runs a template.
local function render(source, case)
  local messages = z.json.decode(z.json.encode(case.messages))
  for _, message in ipairs(messages) do
    message.thinking = message.reasoning_content
  end
  local variables = { messages = messages, tools = case.tools, documents = null }
  variables.add_generation_prompt = case.prompt
  variables.bos_token, variables.eos_token, variables.pad_token = "<bos>", "<eos>", "<pad>"
  return z.data.render(source, variables)
end

local function judge_text(source, case)
  local ok, text = pcall(render, source, case)
  if ok and text == case.text then return "the same text" end
  if ok then return "OTHER TEXT", text end
  return case.error and "an error in both" or "refused", tostring(text)
end

-- Every answer must be labelled, and nothing that anyone else said.
local function judge_derived(tokenizer, case, ids, labelled)
  local kept = {}
  for i, id in ipairs(ids) do
    kept[#kept + 1] = labelled[i] and id or nil
  end
  local learnt, whole = tokenizer:decode(kept), tokenizer:decode(ids)
  for _, message in ipairs(case.messages) do
    local content = type(message.content) == "table" and message.content[1].text or message.content
    local said = content:gsub("^<think>.*</think>", ""):match("%a[%a ]+%a") or content:match("^19$")
    if said and whole:find(said, 1, true) then
      local is_learnt = learnt:find(said, 1, true) ~= nil
      if is_learnt ~= (message.role == "assistant") then return "OTHER LABELS", learnt end
    end
  end
  return "labels on the answers alone"
end

local function judge_labels(tokenizer, source, case)
  local options = { template = source, tools = or_nil(case.tools), generation_prompt = case.prompt }
  local ok, ids, labelled = pcall(z.data.chat, tokenizer, case.messages, options)
  if not ok then return "labels refused", tostring(ids) end
  if table.concat(ids, " ") ~= table.concat(case.ids, " ") then
    -- transformers loses or misspells a content whose form the template does not take.
    local is_lost = case.text:find("'text':", 1, true)
    for _, message in ipairs(case.messages) do
      local said = type(message.content) == "table" and message.content[1].text or message.content
      is_lost = is_lost
        or not case.text:find(said:match("%a+ %a+") or said:match("^%d+$") or "", 1, true)
    end
    return is_lost and "content given in the form that it takes" or "OTHER IDS",
      tokenizer:decode(ids)
  end
  if case.mask == null then return judge_derived(tokenizer, case, ids, labelled) end
  for i, flag in ipairs(case.mask) do
    if labelled[i] ~= (flag == 1) then return "OTHER LABELS", "at token " .. i end
  end
  return "the same ids and labels"
end

---@param folder string
---@return boolean agrees
return function(folder)
  local tokenizer, counts, verdicts = z.data.Tokenizer(folder), {}, {}
  local templates, alike, is_wrong = 0, 0, false
  local function note(place, verdict, detail)
    verdicts[#verdicts + 1] = not counts[verdict] and verdict or nil
    counts[verdict] = (counts[verdict] or 0) + 1
    is_wrong = is_wrong or verdict:find("^OTHER") ~= nil
    if verdict:find("^OTHER") or verdict:find("refused") then
      print(("  %s: %s: %s"):format(place, verdict, z.json.encode(detail):sub(1, 300)))
    end
    return not (verdict:find("^OTHER") or verdict == "refused")
  end
  for line in io.lines(folder .. "/cases.jsonl") do
    local template, is_alike = z.json.decode(line), true
    for _, case in ipairs(template.cases) do
      local place = ("%s, %s%s"):format(
        template.name,
        case.name,
        case.prompt and ", prompted" or ""
      )
      is_alike = note(place, judge_text(template.source, case)) and is_alike
      if case.text then note(place, judge_labels(tokenizer, template.source, case)) end
    end
    templates, alike = templates + 1, alike + (is_alike and 1 or 0)
  end
  for _, verdict in ipairs(verdicts) do
    print(("  %5d %s"):format(counts[verdict], verdict))
  end
  print(("  %d of %d templates give transformers' text in every case"):format(alike, templates))
  return not is_wrong and alike >= 0.98 * templates and templates > 0
end
