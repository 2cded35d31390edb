-- Recognises a chat template. Jinja is not run: we collect the text that the template can write when
-- there are no tools, and accept it only if a known layout accounts for all of that text.
local template = {}

local escapes = { n = "\n", t = "\t", r = "\r" }
local closers = { ["{"] = "}}", ["%"] = "%}", ["#"] = "#}" }

-- Returns a tag's code with each string as `$`, those strings, and where the tag ends.
local function read_tag(source, at, closer)
  local code, strings = {}, {}
  while at <= #source and source:sub(at, at + 1) ~= closer do
    local character = source:sub(at, at)
    if closer ~= "#}" and character:find("['\"]") then
      local stop = at + 1
      while stop <= #source and source:sub(stop, stop) ~= character do
        stop = stop + (source:sub(stop, stop) == "\\" and 2 or 1)
      end
      strings[#strings + 1] = source:sub(at + 1, stop - 1):gsub(
        "\\(.)",
        function(escaped) return escapes[escaped] or escaped end
      )
      character, at = "$", stop
    end
    code[#code + 1], at = character, at + 1
  end
  return table.concat(code), strings, at + 2
end

-- Whether a branch runs only with tools, or with an argument that we never pass.
local function is_unused(condition, strings)
  local compared = " " .. table.concat(strings, " ") .. " "
  if condition:find("^not") or compared:find(" user ") then return false end
  local words = condition .. compared
  return words:find("tool") or words:find("ipython") or words:find("enable_thinking is defined")
end

-- Returns the strings and the code that can shape the output, and the generation prompt.
local function survey(source)
  local strings, codes, prompt = {}, {}, {}
  local branch = {} -- the innermost
  local function add(code, found)
    if branch.unused or code:find("raise_exception") then return end
    codes[#codes + 1] = code
    for _, text in ipairs(found) do
      strings[#strings + 1] = text
      if branch.is_prompt then prompt[#prompt + 1] = text end
    end
  end
  local at, strips = 1, "^"
  while at <= #source do
    local open = source:find("{[{%%#]", at) or #source + 1
    local kind, plain = source:sub(open + 1, open + 1), source:sub(at, open - 1):gsub(strips, "")
    local strips_before = source:sub(open + 2, open + 2) == "-"
    if plain:find("%S") or plain ~= "" and not strips_before then add("", { plain }) end
    local code, found
    code, found, at = read_tag(source, open + 2, closers[kind])
    strips = code:find("%-$") and "^%s+" or kind == "{" and "^" or "^\n"
    local word, rest = code:match("^[-+]?%s*(%a*)%s*(.*)")
    if kind == "{" or kind == "%" and word == "set" then
      add(code, found)
    elseif kind == "%" then
      local continues = word == "elif" or word == "else"
      if continues or word == "endif" or word == "endfor" then branch = branch.outer or branch end
      if continues or word == "if" or word == "for" then
        branch = {
          outer = branch,
          unused = branch.unused or is_unused(rest, found),
          is_prompt = branch.is_prompt or rest:find("^add_generation_prompt"),
        }
        add(rest, {})
      end
    end
  end
  return strings, table.concat(codes, " "), table.concat(prompt)
end

---@class zlua.ChatLayout
---@field name string
---@field open string the token before a role
---@field divider string between the role and the content
---@field close string the token that ends a turn
---@field gap string after it
---@field has_bos boolean?
---@field trims boolean? each content
---@field always_prompts boolean? for an answer, as the first Llama 3 template did
---@field thinks boolean? Qwen3's block of reasoning
---@field default_system string?
---@field cutoff string? the first line of Llama 3.1's system message
---@field date string? the date in its second
---@field uses_today boolean? in place of that date

-- Each of these returns a layout, and the texts that it accounts for beside its markers.
local function chatml(strings, code, all)
  local layout = { name = "ChatML", open = "<|im_start|>", divider = "\n", close = "<|im_end|>" }
  layout.gap, layout.trims = "\n", code:find("trim") ~= nil
  layout.thinks = all:find("</think>\n\n", 1, true) ~= nil
  for _, text in ipairs(strings) do
    layout.default_system = layout.default_system
      or text:match("^<|im_start|>system\n(.+)<|im_end|>\n?$")
  end
  local known = layout.thinks and { "<think>", "</think>", "reasoning_" } or {}
  if layout.default_system then table.insert(known, 1, layout.default_system) end
  return layout, known
end

local function llama3(strings, code)
  local layout = { name = "Llama 3", open = "<|start_header_id|>", close = "<|eot_id|>", gap = "" }
  layout.divider, layout.trims = "<|end_header_id|>\n\n", code:find("trim") ~= nil
  layout.has_bos, layout.uses_today = true, code:find("strftime_now") ~= nil
  for _, text in ipairs(strings) do
    layout.cutoff = layout.cutoff or text:match("Cutting Knowledge Date: [^\n]*\n")
    layout.date = layout.date or text:match("%d%d %a%a%a %d%d%d%d")
  end
  if not layout.cutoff then return layout, { "<|end_header_id|>" } end
  layout.date = layout.date or "26 Jul 2024"
  return layout, { "<|end_header_id|>", layout.cutoff, "Today Date:", layout.date, "%d %b %Y" }
end

local function without(text, part) return (text:gsub(part:gsub("%p", "%%%0"), "")) end

local function quote(text) return (("%q"):format(text:sub(1, 60)):gsub("\\\n", "\\n")) end

---@param source string a Jinja template
---@return zlua.ChatLayout? layout
---@return string? reason why there is none, which names what is unknown
function template.recognise(source)
  local strings, code, prompt = survey(source)
  local all = table.concat(strings)
  local describe = all:find("<|im_start|>", 1, true) and chatml
    or all:find("<|start_header_id|>", 1, true) and llama3
  if not describe then
    local marker = all:match("<[^<>%s]+>") or all:match("%[/?%u+%]") or all:match("%S.*") or source
    return nil, "it writes " .. quote(marker)
  end
  local layout, known = describe(strings, code, all)
  local function unlike(format, ...)
    return nil, ("unlike %s, it " .. format):format(layout.name, ...)
  end
  for _, word in ipairs {
    layout.open,
    layout.close,
    "system",
    "user",
    "assistant",
    "role",
    "content",
  } do
    known[#known + 1] = word
  end
  for _, text in ipairs(strings) do
    local rest = text
    for _, part in ipairs(known) do
      rest = without(rest, part)
    end
    if rest:find("[^\n ]") then return unlike("writes %s", quote(text)) end
  end
  local header = layout.open .. "assistant" .. layout.divider
  layout.always_prompts = prompt == "" and strings[#strings] == header
  if prompt ~= header and not layout.always_prompts then
    return unlike("has the generation prompt %s", quote(prompt))
  end
  if not all:find(layout.close .. layout.gap, 1, true) then
    return unlike("does not end turns with %s", quote(layout.close .. layout.gap))
  end
  if (code:find("bos_token") ~= nil) ~= (layout.has_bos == true) then
    return unlike(layout.has_bos and "does not write bos_token" or "writes bos_token")
  end
  if layout.thinks and not code:find("loop.last", 1, true) then
    return unlike("writes <think> otherwise than Qwen3, which adds it to the last answer alone")
  end
  if code:find("eos_token") then return unlike("writes eos_token") end
  for filter in code:gmatch("|%s*([%w_]+)") do
    if filter ~= "trim" and filter ~= "length" then return unlike("uses the filter %s", filter) end
  end
  return layout
end

return template
