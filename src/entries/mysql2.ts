export { QueryError } from "../session/QueryError.js"
export * as MysqlPool from "../MysqlPool.js"
