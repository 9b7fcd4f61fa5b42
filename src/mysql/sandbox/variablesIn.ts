import { Scanner, words } from "../../sqltext/tokens.js"

const sessionScopes = words("session local")
const otherScopes = words("global persist persist_only")
/** After SET, these begin something else than a list of variables. */
const notVariables = words("password role default resource statement")
const CHARACTER_SETS = ["character_set_client", "character_set_results", "collation_connection"]
/** Each server has one of the two spellings, or both. */
const TRANSACTION_TERMS = ["transaction_isolation", "transaction_read_only", "tx_isolation", "tx_read_only"]

/** The variables of the session that a text may set, each as an expression that can be read and assigned to. */
export const variablesIn = (sql: string): Array<string> => {
  const found: Array<string> = []
  let [isSet, expectsName, isFirst, depth] = [false, false, true, 0]
  for (const token = new Scanner(sql, "mysql"); token.nextSignificant();) {
    const word = token.folded
    const wasFirst = isFirst
    isFirst = token.is(";")
    depth += Number(token.is("(")) - Number(token.is(")"))
    if (wasFirst) isSet = expectsName = word === "set"
    else if (word === "@" && token.next() && token.kind !== "gap") {
      found.push(`@${token.text}`)
      expectsName = false
    } else if (token.is(",")) expectsName = isSet && depth === 0
    else if (expectsName && token.kind === "word" && !sessionScopes.has(word)) {
      if (word === "transaction") found.push(...TRANSACTION_TERMS.map((name) => `@@SESSION.${name}`))
      if (word === "transaction" || notVariables.has(word)) isSet = false
      else if (/^(names|character|charset)$/.test(word))
        found.push(...CHARACTER_SETS.map((name) => `@@SESSION.${name}`))
      else if (!otherScopes.has(word)) found.push(`@@SESSION.${word}`)
      expectsName = false
    }
  }
  return found
}
