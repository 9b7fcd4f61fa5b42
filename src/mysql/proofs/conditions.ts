// What a session's variables, as every loan finds them, say about proofs.
import type { Variables } from "../reset/baseline.js"

const MOST_PREPARED = 200

/** MariaDB 10.5 and later, or MySQL 8 and later. Servers that only speak the protocol add their name, as in `8.0.11-TiDB`. */
const knownServer =
  /^(10\.([5-9]|\d\d)|1[1-9]\.\d+)\.[\d-]+MariaDB|^([89]|\d\d)\.\d+\.\d+($|-(\d(?!.*MariaDB)|log|commercial|cloud|google|azure))/
/** In the others, such as Shift JIS, the second byte of a character can look like a backslash or a backtick. */
const plainCharset = /^(utf8(mb[34])?|latin1|ascii)$/
const otherGrammar = /NO_BACKSLASH_ESCAPES|ORACLE|MSSQL/

/** The server reads a text as `tablesOfPlainRead` does, and keeps no record of it that the next borrower could see. */
export const allowsProofs = (variables: Variables): boolean =>
  knownServer.test(variables.get("version") ?? "") &&
  plainCharset.test(variables.get("character_set_client") ?? "") &&
  !otherGrammar.test(variables.get("sql_mode") ?? "") &&
  variables.get("profiling") !== "ON" &&
  !variables.get("optimizer_trace")?.includes("enabled=on")

/** How many prepared statements a connection may keep. If all the server's connections did, a quarter would still be free. */
export const mostPrepared = (variables: Variables): number => {
  const share = Number(variables.get("max_prepared_stmt_count")) / Number(variables.get("max_connections"))
  return Math.min(Math.floor(share * 0.75) || 0, MOST_PREPARED)
}
