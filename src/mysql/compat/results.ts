import type mysql from "mysql2"

/** The two values that mysql2 passes to a query's callback. */
export interface MysqlResult {
  readonly result: unknown
  readonly fields: unknown
}

/** What `query` gives. Of several results, as from a CALL, `rows` are those of the last that has any. */
export interface QueryResult<Row> {
  readonly rows: Array<Row>
  readonly fields: ReadonlyArray<mysql.FieldPacket>
  readonly affectedRows: number
  readonly insertId: number | string
}

export const present = ({ result, fields }: MysqlResult): QueryResult<any> => {
  const several = Array.isArray(fields) && fields.some((item) => item === undefined || Array.isArray(item))
  const results = (several ? result : [result]) as Array<unknown>
  const index = results.findLastIndex((item) => Array.isArray(item))
  const header = results.findLast((item) => !Array.isArray(item)) as mysql.ResultSetHeader | undefined
  return {
    rows: (results[index] ?? []) as Array<unknown>,
    fields: ((several ? fields[index] : fields) ?? []) as Array<mysql.FieldPacket>,
    affectedRows: header?.affectedRows ?? 0,
    insertId: header?.insertId ?? 0
  }
}
