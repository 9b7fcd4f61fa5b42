export * as MysqlSql from "../MysqlSql.js"
